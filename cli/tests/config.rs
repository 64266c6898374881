//! `laneway config`, the example files and the reference page.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::{Ended, laneway, run};
use serde_json::{Value, json};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn check(text: impl AsRef<[u8]>, flags: &str) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    // The file in force is often the one being checked.
    run(laneway(&format!("config {flags} --check")).arg(file.path()).env("LANEWAY_CONFIG", file.path()))
}

/// The names and values, without where they came from.
fn values(listing: &Value) -> Value {
    let settings = listing["settings"].as_array().unwrap().iter();
    settings.map(|it| (it["name"].as_str().unwrap(), it["value"].clone())).collect()
}

#[test]
fn every_setting_is_shown_with_its_source_in_a_file_that_reads_back() {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join(".config/laneway/laneway.toml");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    let cost = "[[cost]]\nplugin = mm\noperation = offer\nbandwidth_gbs = 7\n";
    fs::write(&file, format!("max_rails = 2\nlog = info\n[tcp]\nport_range = 5000:5100\n{cost}")).unwrap();
    let config = |flags| run(laneway(flags).env("HOME", home.path()).env("LANEWAY_LOG", "ERROR"));

    let listing = config("config --json").object();
    let found = |name: &str| {
        let it = listing["settings"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        json!([it["value"], it["origin"]])
    };
    assert_eq!(found("max_rails"), json!(["2", format!("{}:1", file.display())]));
    assert_eq!(found("tcp.port_range"), json!(["5000-5100", format!("{}:4", file.display())]));
    assert_eq!(found("log"), json!(["error", "LANEWAY_LOG"]));
    assert_eq!((found("mm.cross_memory"), found("plugin_path")), (json!(["on", null]), json!(["", null])));

    let text = config("config").text();
    assert!(text.lines().any(|line| line.starts_with("log = \"error\"") && line.ends_with("# LANEWAY_LOG")), "{text}");
    let again = check(text, "--json").object();
    assert_eq!((values(&again), &again["costs"][0]["bandwidth_gbs"]), (values(&listing), &json!(7.0)));
}

#[test]
fn a_shared_key_is_never_printed() {
    const KEY: &str = "correct-horse-battery";
    let mut outputs = vec![check(format!("shared_key = {KEY}"), ""), check(format!("shared_key = '{KEY}"), "")];
    for command in ["config", "config --json", "config --reference", "info", "doctor"] {
        outputs.push(run(laneway(command).env("LANEWAY_SHARED_KEY", KEY).env("LANEWAY_LOG", "trace")));
    }
    assert!(outputs[2].stdout.contains("# shared_key = \"(hidden)\""), "{:?}", outputs[2]);
    assert!(!format!("{outputs:?}").contains("horse"), "{outputs:?}");
}

#[test]
fn a_check_finds_mistakes_in_the_cores_settings_and_in_plugins_tables() {
    let cases = [
        ("\nmax_rails = 0", ":2: max_rails cannot be \"0\""),
        ("transports = [mm, tpc]", ":1: in transports, no plugin is named \"tpc\"; did you mean tcp?"),
        ("[tcp]\nport_rnage = 1", ":2: tcp has no setting named \"port_rnage\"; did you mean port_range?"),
        ("[mm]\ncross_memory = maybe", ":2: mm.cross_memory cannot be \"maybe\""),
        ("[laneway]\nmax_rails = 0", ":2: max_rails cannot be \"0\""),
        ("[laneway]\ntransports = ib", ":2: in transports, no plugin is named \"ib\"; did you mean rc_verbs,ud_verbs?"),
        ("[general]\nlog = info", ":2: no plugin here is named \"general\""),
        ("[site]\nUCX_TLS = sm", "`laneway config --from-ucx`"),
        ("devices = ^10.0.0.0/33", ":1: in devices, \"10.0.0.0/33\" is no subnet"),
        ("[tcp]\nkeepalive = 0", "with this file, tcp does not start: tcp.keepalive is zero"),
    ];
    for (text, words) in cases {
        check(text, "").assert_fails(2, words);
    }
    run(&mut laneway("config --check /no/such/file")).assert_fails(2, "/no/such/file: cannot read it");
}

#[test]
fn a_check_warns_of_what_may_be_meant_for_other_hosts() {
    let cases = [
        ("[elsewhere]\ndepth = 1", "no plugin here is named \"elsewhere\""),
        ("devices = no_such_0", "devices (no_such_0) matches no network device here"),
        ("[elsewhere]\ndepth = 1\nlog = on", "move log above the first table"),
        ("plugin_path = /no/such", "is no folder here"),
        ("transports = ^all", "no plugin that these settings allow"),
    ];
    for (text, words) in cases {
        let checked = check(text, "");
        checked.assert_fails(0, words);
        assert!(!checked.stderr.contains("is valid"), "{checked:?}");
    }
    check("[laneway]\ndevices = 127.0.0.0/8", "").assert_fails(0, "is valid");
    assert_eq!(check("devices = ^docker0", "--json").object()["warnings"], json!([]));
}

#[test]
fn files_as_people_save_them_check_like_clean_ones() {
    let clean = check("transports = [\"mm\", \"tcp\"]\nrendezvous_threshold = 8192\n[tcp]\nkeepalive = 60\n", "--json");
    let clean = values(&clean.object());
    for size in ["8k", "\"8KiB\"", "\"8192\""] {
        let text =
            format!("\u{feff}Transports = \"MM, Tcp\"\r\nrendezvous-threshold={size}\r\n[TCP]\r\nkeepalive = 1m");
        assert_eq!(values(&check(text, "--json").object()), clean);
    }
}

#[test]
fn the_example_files_are_valid_also_with_their_suggestions_taken() {
    let shared = tempfile::tempdir().unwrap();
    for name in ["workstation", "containers", "gpu-cluster"] {
        let text = fs::read_to_string(in_checkout(&format!("examples/settings/{name}.toml"))).unwrap();
        let take =
            |line: &str| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line).to_owned() + "\n";
        let taken = text.lines().map(take).collect::<String>().replace("/run/laneway", shared.path().to_str().unwrap());
        let [plain, taken] = [text, taken].map(|text| check(text, "--json").object());
        assert!(plain["settings"].as_array().unwrap().len() < taken["settings"].as_array().unwrap().len(), "{name}");
        assert_eq!(plain["warnings"], json!([]), "{name}");
    }
}

#[test]
fn the_reference_page_is_what_the_settings_declare() {
    let page = fs::read_to_string(in_checkout("docs/settings-reference.md")).unwrap();
    let remedy = "run `cargo run -- config --reference > docs/settings-reference.md`";
    assert!(run(&mut laneway("config --reference")).text() == page, "the page is out of date; {remedy}");
    for name in ["`transports`", "`cross_memory`", "`port_range`"] {
        assert!(page.contains(&format!("\n| {name} |")), "{name}");
    }
}

#[test]
fn ucx_settings_become_a_file_that_checks() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("ucx.conf"), "export UCX_TCP_PORT_RANGE=5000:5100\nUCX_MAX_RNDV_RAILS=1\n").unwrap();
    let variables = [
        ("UCX_TLS", "posix,ugni,TCP"),
        ("UCX_MPI_MAX_RNDV_RAILS", "3"),
        ("UCX_NEW_THING", "a\nlog = \"off\""),
        ("LANEWAY_MAX_RAILS", "9"),
    ];
    let text = run(laneway("config --from-ucx --prefix MPI").env("HOME", home.path()).envs(variables)).text();
    assert!(text.contains("# UCX_NEW_THING=") && text.contains("no plugin here has the name: ugni\n"), "{text}");
    let expected =
        json!({ "transports": "mm,tcp", "max_rails": "3", "mm.cross_memory": "off", "tcp.port_range": "5000-5100" });
    assert_eq!(values(&check(text, "--json").object()), expected);

    for (list, meant) in [("ugni", "^all"), ("^ugni", "all"), ("ugni,^tcp", "^all"), ("^ugni,tcp", "^tcp")] {
        let listing = run(laneway("config --from-ucx --json").env("UCX_TLS", list)).object();
        assert_eq!(values(&listing)["transports"], meant, "{list}");
    }
    run(laneway("config --from-ucx").env("UCX_RNDV_THRESH", "big")).assert_fails(2, "UCX_RNDV_THRESH cannot be");
    assert_eq!(values(&run(laneway("config --json").env("UCX_TLS", "tcp")).object())["transports"], "all");
}

#[test]
fn json_holds_no_letter_that_could_steer_a_terminal() {
    let folder = "/no/such\u{9b}2J\u{202e}";
    for arguments in ["config --json", "info --json"] {
        let text = run(laneway(arguments).env("LANEWAY_PLUGIN_PATH", folder)).text();
        assert!(!text.contains(['\u{9b}', '\u{202e}']), "{text:?}");
        assert!(serde_json::from_str::<Value>(&text).unwrap().to_string().contains(folder), "{text:?}");
    }
}
