//! The bound on notifications that nobody receives.

use laneway::{Access, Error, Selector};
use laneway_sim::Spec;

use crate::memory::noise;
use crate::rig::with_rig;

#[test]
fn unreceived_notifications_are_refused_past_their_limit_but_an_awaited_one_is_not() {
    const KEPT: u64 = (1 << 16) + 100;
    const LONG: usize = 1 << 20;
    with_rig(Spec::frames(), &[("unexpected_limit", "16000")], |rig| {
        let ([out, _], target) = (rig.connected(), &rig.workers[1]);
        let region = target.context().allocate(LONG, Access::WRITE).unwrap();
        let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
        let notify = |tags: std::ops::Range<u64>| {
            tags.for_each(|tag| out.put_notify(&remote, 0, (), tag).detach());
            rig.finish(Box::new(out.flush())).error
        };
        let is_refusal = |error: Option<Error>| error.is_some_and(|it| it.to_string().contains("unexpected_limit"));

        assert_eq!(notify(0..KEPT), None);
        assert!(is_refusal(notify(KEPT..KEPT + 10)));
        let awaited = target.receive(u64::MAX - 1, ());
        assert_eq!(notify(u64::MAX - 1..u64::MAX), None);
        rig.succeed(Box::new(awaited));
        assert!(is_refusal(rig.finish(Box::new(out.put_notify(&remote, 0, noise(1, LONG), KEPT))).error));
        rig.finish(Box::new(out.flush()));

        assert!(std::iter::from_fn(|| Some(target.claim(Selector::ANY)?.tag())).eq(0..KEPT));
        assert_eq!(notify(0..10), None);
    });
}
