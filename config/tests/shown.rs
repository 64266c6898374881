//! Settings as they are shown, and the one that never is.

use std::fs;
use std::path::Path;

use laneway_config::{Error, Settings};
use laneway_plugin_api::{Setting, SettingKind};

const KEY: &str = "Correct Horse Battery";

fn from_file(text: &str) -> Result<Settings, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Settings::default().read_file(&file).cloned()
}

fn values(settings: &Settings) -> Vec<String> {
    settings.describe().iter().map(ToString::to_string).collect()
}

#[test]
fn what_is_shown_reads_back_the_same() {
    let changed = "transports = [MM, ^tcp]\ndevices = mlx5_[0-3]:1\nplugin_path = '/a \"b\"\\c:/d'\nroute = MM/Frames\n\
                   rendezvous_threshold = 1.5k\nlocal_rendezvous_threshold = auto\nunexpected_limit = inf\n\
                   registration_cache = 0\nclose_timeout = 0.25\njoin_address = node1:7477\n";
    for settings in [Settings::default(), from_file(changed).unwrap()] {
        let shown = values(&settings);
        assert_eq!(values(&from_file(&shown.join("\n")).unwrap()), shown);
    }
    let shown = values(&from_file(changed).unwrap());
    for line in [r#"transports = "mm,^tcp""#, r#"rendezvous_threshold = "1536""#, r#"close_timeout = "250ms""#] {
        assert!(shown.iter().any(|it| it == line), "{line} in {shown:?}");
    }
}

#[test]
fn each_value_names_the_source_that_won() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "log = info\nmax_rails = 2\n[tcp]\nkeepalive = 1m\nport_range = 1").unwrap();
    let settings =
        Settings::load_from(file.path(), [("LANEWAY_LOG", "off"), ("LANEWAY_TCP_PORT_RANGE", "5:6")]).unwrap();
    let declared = [
        Setting::new("keepalive", SettingKind::Duration, "30s", ""),
        Setting::new("port_range", SettingKind::Ports, "0", ""),
    ];
    let infos = settings.describe().into_iter().chain(settings.describe_plugin("tcp", &declared).unwrap());
    let set: Vec<_> =
        infos.filter_map(|it| Some(format!("{} {} {} {}", it.name, it.default, it.value, it.origin?))).collect();
    let path = file.path().display();
    let expected = [
        "log warn off LANEWAY_LOG".into(),
        format!("max_rails 4 2 {path}:2"),
        format!("keepalive 30s 60s {path}:4"),
        "port_range 0 5-6 LANEWAY_TCP_PORT_RANGE".into(),
    ];
    assert_eq!(set, expected);
}

#[test]
fn a_shared_key_keeps_its_letters_and_is_never_shown() {
    let settings = from_file(&format!("shared_key = {KEY}")).unwrap();
    assert_eq!(settings.shared_key(), Some(KEY.as_bytes()));
    let misspelt = Settings::load_from(Path::new("/dev/null"), [("LANEWAY_SHARED_KYE", KEY)]).unwrap();
    let mut outputs = vec![
        format!("{settings:?} {:?} {:?}", settings.describe(), values(&settings)),
        format!("{misspelt:?} {:?}", misspelt.check_plugins(&[])),
    ];
    let broken =
        ["shared_key = Horse", "shared_key = \"KEY", "shared_key: KEY", "shared_key =\nKEY", "sharedkey = KEY"];
    outputs.extend(broken.map(|text| from_file(&text.replace("KEY", KEY)).unwrap_err().to_string()));
    for output in outputs {
        assert!(!output.contains("Horse"), "{output}");
    }
    assert_eq!(from_file(&values(&settings).join("\n")).unwrap().shared_key(), None);
}

#[test]
fn a_file_with_a_mistake_changes_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "log = info\nmax_rails = 0").unwrap();
    let mut settings = Settings::default();
    assert!(settings.read_file(&file).is_err());
    assert_eq!(settings.log(), "warn");
}
