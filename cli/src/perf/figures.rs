//! The outcome of one job.

use super::job::Job;
use super::round::Timing;

pub struct Figures {
    pub job: Job,
    pub iterations: u64,
    pub route: String,
    pub seconds: f64,
    pub latency_us: f64,
    pub p99_us: f64,
    pub rate_mps: f64,
    pub bandwidth_gbs: f64,
}

impl Figures {
    pub fn new(job: Job, iterations: u64, timings: Vec<Timing>, route: String) -> Figures {
        let seconds = timings.iter().map(|it| it.elapsed).max().unwrap_or_default().as_secs_f64();
        let rate = iterations as f64 * job.test.ways() * timings.len() as f64 / seconds;
        let mut samples: Vec<_> = timings.into_iter().flat_map(|it| it.samples).collect();
        samples.sort_unstable_by(f64::total_cmp);
        let percentile = |rank: usize| samples.get(samples.len() * rank / 100).map_or(0.0, |seconds| seconds * 1e6);
        let (latency_us, p99_us) = (percentile(50), percentile(99));
        let (rate_mps, bandwidth_gbs) = (rate / 1e6, rate * job.size as f64 / 1e9);
        Figures { job, iterations, route, seconds, latency_us, p99_us, rate_mps, bandwidth_gbs }
    }
}
