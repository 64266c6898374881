//! The stored form of measured costs.

use laneway_config::{Cost, Error, Settings};

/// Version 1, with every key. Files like this exist, so this text never changes.
const VERSION_1: &str = r#"
[[cost]]
version = 1
plugin = "mm"
device = "memory"
operation = "frames"
latency_ns = 92.5
overhead_ns = 21
bandwidth_gbs = 14.8
eager_limit = "192KiB"

[[cost]]
version = 1
plugin = "cuda_copy"
device = "all"
operation = "copy"
source = "cuda"
destination = "cuda"
bandwidth_gbs = 1900
"#;

fn from_file(text: &str) -> Result<Settings, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Settings::default().read_file(&file).cloned()
}

fn written(settings: &Settings) -> String {
    settings.costs().iter().map(|cost| format!("\n{cost}")).collect()
}

#[test]
fn version_1_is_read_and_written_as_it_always_was() {
    let settings = from_file(VERSION_1).unwrap();
    let [frames, copy] = settings.costs() else { panic!("{settings:?}") };
    assert_eq!((frames.latency_ns, frames.overhead_ns, frames.bandwidth_gbs), (Some(92.5), Some(21.0), Some(14.8)));
    assert_eq!((frames.eager_limit, copy.eager_limit), (Some(192 << 10), None));
    assert!(frames.device.allows("memory") && !frames.device.allows("lo") && frames.source == "host");
    assert_eq!((copy.source.as_str(), copy.latency_ns, copy.device.allows("gpus")), ("cuda", None, true));
    assert_eq!(written(&settings), VERSION_1);
}

#[test]
fn costs_can_be_appended_to_any_file_and_typed_loosely() {
    let loose = VERSION_1.replace('"', "").replace("version = 1\n", "").to_uppercase().replace('\n', "\r\n");
    let settings = from_file(&format!("staging_limit = 8M\n[tcp]\nkeepalive = 5\n{VERSION_1}{loose}")).unwrap();
    assert_eq!(written(&settings), VERSION_1.repeat(2));
}

#[test]
fn a_later_version_is_skipped_with_one_warning_whatever_it_holds() {
    let later = "[[cost]]\nversion = 2\nlatency_ns = \"fast\"\ncurve = [{ size = 8, ns = 1 }]\n".repeat(2);
    let settings = from_file(&format!("{later}{VERSION_1}")).unwrap();
    assert_eq!(written(&settings), VERSION_1);
    let [warning] = &settings.check_plugins(&["mm", "cuda_copy"]).unwrap()[..] else { panic!() };
    assert!(warning.ends_with(":2: costs from a later Laneway are ignored; run `laneway tune` again"), "{warning}");
}

#[test]
fn a_mistake_in_a_cost_names_its_line() {
    let cases = [
        ("latency_ns = 92.5", "latency_ns = -1", ":7: latency_ns cannot be"),
        ("latency_ns = 92.5", "latency_ns = nan", ":7: latency_ns cannot be"),
        ("latency_ns = 92.5", "latency_ns = 92,5", ":7: latency_ns cannot be"),
        ("latency_ns = 92.5", "latency_us = 1", ":7: a cost has no key named \"latency_us\"; did you mean latency_ns?"),
        ("latency_ns = 92.5", "log = \"info\"", ":7: log is not part of a cost; move it above"),
        ("14.8", "0", ":9: bandwidth_gbs cannot be"),
        ("\"frames\"", "\"frame\"", ":6: operation cannot be"),
        ("\"mm\"", "\"mm, tcp\"", ":4: plugin cannot be"),
        ("plugin = \"mm\"", "", ":3: a cost needs a plugin"),
    ];
    for (right, wrong, words) in cases {
        let error = from_file(&VERSION_1.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(from_file("[cost]\nplugin = \"mm\"").unwrap_err().to_string().contains("[[cost]]"));
    assert!(from_file(&VERSION_1.repeat(513)).unwrap_err().to_string().contains("over 1024 costs"));
}

#[test]
fn a_cost_for_a_plugin_that_is_elsewhere_is_a_warning_and_a_slip_is_an_error() {
    let settings = from_file(&VERSION_1.repeat(2)).unwrap();
    assert_eq!(settings.check_plugins(&["mm"]).unwrap().len(), 1);
    let slip = from_file(&VERSION_1.replace("cuda_copy", "cuda_cpy")).unwrap();
    assert!(slip.check_plugins(&["mm", "cuda_copy"]).unwrap_err().to_string().contains("did you mean cuda_copy?"));
}

#[test]
fn a_devices_name_stays_a_name() {
    let settings = from_file(&Cost::new("tcp", "eth*", "bulk").to_string()).unwrap();
    assert!(settings.costs()[0].device.allows("eth*") && !settings.costs()[0].device.allows("eth0"));
}
