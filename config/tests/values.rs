//! The forms that values take.

use std::time::Duration;

use laneway_config::{Error, NameList, Settings};
use laneway_plugin_api::{Setting, SettingKind, Value};

fn with(name: &str, value: &str) -> Settings {
    Settings::default().set(name, value).unwrap().clone()
}

fn read(kind: SettingKind, text: &str) -> Result<Value, Error> {
    with("any.value", text).plugin_values("any", &[Setting::new("value", kind, "0", "")]).map(|all| all[0].clone())
}

fn check(kind: SettingKind, good: &[(&str, u64)], bad: &[&str]) {
    for &(text, number) in good {
        assert_eq!(read(kind, text).map(|value| value.number), Ok(number), "{text}");
    }
    for text in bad {
        let error = read(kind, text).expect_err(text).to_string();
        assert!(error.contains(&format!("any.value cannot be {text:?}; expected")), "{error}");
    }
}

fn allowed(list: &NameList, among: &str) -> String {
    among.split(' ').filter(|name| list.allows(name)).collect::<Vec<_>>().join(" ")
}

#[test]
fn defaults_force_nothing() {
    let settings = Settings::default();
    assert!(settings.transports().allows("tcp") && !settings.transports().names("tcp"));
    assert_eq!(settings.devices().to_string(), "all");
    assert!(settings.plugin_path().is_empty());
    assert_eq!((settings.route(), settings.rendezvous_threshold(), settings.staging_memory()), (None, None, None));
    assert_eq!((settings.log(), settings.max_rails()), ("warn", 4));
    assert_eq!((settings.staging_limit(), settings.unexpected_limit()), (32 << 20, 256 << 20));
    assert_eq!([settings.handshake_timeout(), settings.close_timeout()], [10, 30].map(Duration::from_secs));
}

#[test]
fn sizes_are_in_powers_of_1024() {
    let same = ["8192", "8k", "8K", "8kb", "8KiB", "8 k", " \"8192\" ", "8_192", "8192B"].map(|text| (text, 8192));
    check(SettingKind::Size, &same, &["", "k", "-1", "8x", "1,5M", "8.192", "1.2.3k", "16777216T"]);
    check(SettingKind::Size, &[("1.5M", 3 << 19), ("2G", 2 << 30), (".5k", 512), ("0", 0), ("INF", u64::MAX)], &[]);
}

#[test]
fn a_bare_time_is_in_seconds() {
    let good = [("20", 20_000), ("1.5s", 1500), ("100MS", 100), ("5m", 300_000), ("1 h", 3_600_000), ("2000us", 2)];
    check(SettingKind::Duration, &good.map(|(text, ms)| (text, ms * 1_000_000)), &["soon", "-1s", "1h30m", "9999999h"]);
}

#[test]
fn switches_counts_and_text() {
    check(SettingKind::Switch, &[("y", 1), ("ON", 1), ("true", 1), ("1", 1), ("No", 0), ("off", 0)], &["2", "maybe"]);
    check(SettingKind::Count, &[("4", 4), ("0x7FFF", 0x7fff), ("1_000", 1000)], &["4k", "1.5", "-1"]);
    assert_eq!(read(SettingKind::Text, "'/Dev/shm'").unwrap().text, "/Dev/shm");
}

#[test]
fn ports_are_one_or_a_range() {
    for (text, ends) in [("5000-5100", (5000, 5100)), ("5000 : 5100", (5000, 5100)), ("22", (22, 22)), ("any", (0, 0))]
    {
        assert_eq!(read(SettingKind::Ports, text).map(|value| (value.number, value.last)), Ok(ends));
    }
    check(SettingKind::Ports, &[], &["5100-5000", "65536", "5000-", "5000,5100"]);
}

#[test]
fn transport_lists_do_what_was_plainly_meant() {
    for (text, expected) in [
        ("all", "self mm tcp cuda_ipc"),
        ("tcp, MM", "mm tcp"),
        ("\"tcp\",,'self'", "self tcp"),
        ("tcp mm", "mm tcp"),
        ("^tcp", "self mm cuda_ipc"),
        ("^ tcp,mm", "self cuda_ipc"),
        ("^tcp,^mm", "self cuda_ipc"),
        ("mm,cuda-ipc,^cuda_ipc", "mm"),
        ("all,^tcp,mm", "self mm cuda_ipc"),
        ("^all", ""),
    ] {
        let list = with("transports", text).transports().clone();
        assert_eq!(allowed(&list, "self mm tcp cuda_ipc"), expected, "{text}");
        assert_eq!(with("transports", &list.to_string()).transports(), &list, "{text}");
    }
    let list = with("transports", "all,mm,tcp,^tcp").transports().clone();
    assert_eq!(["MM", "self", "tcp"].map(|name| list.names(name)), [true, false, false]);
}

#[test]
fn device_lists_take_patterns() {
    for (text, expected) in [
        ("mlx5_0", "mlx5_0:1 mlx5_0:2"),
        ("ETH0,mlx5_0:2", "eth0 mlx5_0:2"),
        ("mlx5_[0-3]:1", "mlx5_0:1 mlx5_2:1"),
        ("mlx5_[2,4]", "mlx5_2:1 mlx5_4:1"),
        ("mlx5_[^0]", "mlx5_2:1 mlx5_4:1"),
        ("mlx5_*,^mlx5_0", "mlx5_2:1 mlx5_4:1"),
        ("^br-*,mlx5_?", "eth0 eth01"),
    ] {
        let devices = "eth0 eth01 br-1 mlx5_0:1 mlx5_0:2 mlx5_2:1 mlx5_4:1";
        assert_eq!(allowed(with("devices", text).devices(), devices), expected, "{text}");
    }
}

#[test]
fn a_route_is_a_transport_an_operation_or_both() {
    assert_eq!(with("route", "Auto").route(), None);
    for (text, parts) in
        [("offer", (None, Some("offer"))), ("TCP", (Some("tcp"), None)), ("mm/frames", (Some("mm"), Some("frames")))]
    {
        let route = with("route", text).route().unwrap().clone();
        assert_eq!((route.transport.as_deref(), route.operation.as_deref()), parts);
        assert_eq!(route.to_string(), text.to_lowercase());
    }
}

#[test]
fn a_threshold_is_automatic_a_size_or_never() {
    let read = ["auto", "0", "inf"].map(|text| with("rendezvous_threshold", text).rendezvous_threshold());
    assert_eq!(read, [None, Some(0), Some(u64::MAX)]);
}

#[test]
fn a_bad_value_names_the_forms_and_changes_nothing() {
    for (name, value, expected) in [
        ("transports", ",", "such as mm,tcp"),
        ("transports", "mm,^", "such as mm,tcp"),
        ("devices", "mlx5_[0", "patterns"),
        ("plugin_path", "/opt:plugins", "absolute"),
        ("log", "loud", "off, error, warn"),
        ("route", "mm/frame", "frames, bulk"),
        ("rendezvous_threshold", "big", "auto, inf"),
        ("staging_memory", "host,cuda", "one kind"),
        ("staging_limit", "63k", "at least 64KiB"),
        ("max_rails", "0", "at least 1"),
        ("handshake_timeout", "0", "above zero"),
        ("max_rail", "2", "did you mean max_rails?"),
        ("tls", "tcp", "did you mean transports?"),
        ("colour", "red", "there are transports, devices"),
    ] {
        let mut settings = Settings::default();
        let error = settings.set(name, value).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(expected), "{error}");
        assert_eq!(format!("{settings:?}"), format!("{:?}", Settings::default()));
    }
}

#[test]
fn the_settings_of_groups_are_automatic_or_checked() {
    let mut settings = Settings::default();
    for (name, right, wrong) in [
        ("join_address", "[::1]:7477", "node1"),
        ("collective_algorithm", "Ring", "tree"),
        ("collective_radix", "16", "1"),
        ("collective_piece", "1k", "0"),
    ] {
        settings.set(name, "auto").unwrap().set(name, right).unwrap();
        assert!(settings.set(name, wrong).unwrap_err().to_string().contains(wrong));
    }
    assert_eq!((settings.join_address(), settings.collective_algorithm()), (Some("[::1]:7477"), Some("ring")));
    assert_eq!((settings.collective_radix(), settings.collective_piece()), (Some(16), Some(1024)));
}
