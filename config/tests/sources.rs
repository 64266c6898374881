//! Files and variables, with an environment that each test makes up.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use laneway_config::{Error, Settings};
use laneway_plugin_api::{Setting, SettingKind};
use tempfile::{TempDir, tempdir};

const KNOWN: [&str; 6] = ["self", "mm", "tcp", "rc_mlx5", "rc_verbs", "ud_verbs"];
const TCP: [Setting; 2] =
    [Setting::new("port_range", SettingKind::Ports, "0", ""), Setting::new("buffer", SettingKind::Size, "1k", "")];

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

fn from_variables(variables: &[(&str, &str)]) -> Result<Settings, Error> {
    Settings::load_from(Path::new("/dev/null"), variables.iter().copied())
}

fn from_path(path: &Path) -> Result<Settings, Error> {
    from_variables(&[("LANEWAY_CONFIG", path.to_str().unwrap())])
}

fn from_file(content: impl AsRef<[u8]>) -> Result<Settings, Error> {
    from_path(&write(&tempdir().unwrap(), "site.toml", content))
}

/// Runs every check that a context would, and returns the warnings.
fn checked(settings: Result<Settings, Error>) -> Result<Vec<String>, Error> {
    let settings = settings?;
    settings.plugin_values("tcp", &TCP)?;
    settings.check_plugins(&KNOWN)
}

#[track_caller]
fn assert_refused(settings: Result<Settings, Error>, words: &[&str]) {
    let error = checked(settings).unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

#[test]
fn each_source_wins_over_those_before_it() {
    let folder = tempdir().unwrap();
    let names = ["a", "b", "c", "d", "e"];
    let file = |name, rank: usize| {
        let lines: String = names[rank - 1..].iter().map(|name| format!("{name} = {rank}\n")).collect();
        write(&folder, name, format!("max_rails = {rank}\n[rc_mlx5]\n{lines}"))
    };
    let (system, named) = (file("system.toml", 1), file("job.toml", 3));
    file(".config/laneway/laneway.toml", 2);
    let variables = [
        ("HOME", folder.path().to_str().unwrap()),
        ("XDG_CONFIG_HOME", "relative"),
        ("LANEWAY_CONFIG", named.to_str().unwrap()),
        ("LANEWAY_MAX_RAILS", "7"),
        ("LANEWAY_RC_MLX5_D", "4"),
        ("LANEWAY_RC_MLX5_E", "4"),
    ];
    let mut settings = Settings::load_from(&system, variables).unwrap();
    settings.set("rc_mlx5.e", "bad").unwrap().set("rc_mlx5.e", "5").unwrap();
    let values = settings.plugin_values("rc_mlx5", &names.map(|name| Setting::new(name, SettingKind::Count, "0", "")));
    assert_eq!(values.unwrap().iter().map(|value| value.number).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!(settings.max_rails(), 7);
}

#[test]
fn the_config_folder_can_be_moved() {
    let folder = tempdir().unwrap();
    write(&folder, "laneway/laneway.toml", "log = 'debug'");
    let settings = Settings::load_from(&folder.path().join("absent"), [("XDG_CONFIG_HOME", folder.path())]);
    assert_eq!(settings.unwrap().log(), "debug");
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = "# café\ntransports = [\"mm\", \"tcp\"]\nrendezvous_threshold = 8192\n[tcp]\nport_range = \"50-51\"\n";
    let utf16 =
        |mark: &str, bytes: fn(u16) -> [u8; 2]| (mark.to_owned() + clean).encode_utf16().flat_map(bytes).collect();
    let variants: [Vec<u8>; 13] = [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        clean.replace('\n', "\r").replace(' ', "\u{a0}").into(),
        clean.chars().map(|letter| letter as u8).collect(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        utf16("", u16::to_le_bytes),
        utf16("", u16::to_be_bytes),
        [utf16("\u{feff}", u16::to_le_bytes), b"\n".to_vec()].concat(),
        format!("[Laneway]\n{clean}").into(),
        clean.to_uppercase().replace('_', "-").into(),
        "transports = mm, tcp\n  rendezvous_threshold=8KiB # small\ntcp.port_range = 50:51".into(),
        "transports = [mm, tcp]\nrendezvous_threshold = “8k”\ntcp = { port_range = '50-51' }".into(),
    ];
    for variant in variants {
        let settings = from_file(&variant).unwrap();
        assert_eq!(settings.transports().to_string(), "mm,tcp");
        assert_eq!(settings.rendezvous_threshold(), Some(8192));
        let values = settings.plugin_values("tcp", &TCP).unwrap();
        assert_eq!((values[0].number, values[0].last, values[1].number), (50, 51, 1024));
    }
}

#[test]
fn a_mistake_in_a_file_names_its_line() {
    for (text, line, words) in [
        ("\nstaging_limit = 8x", 2, "a size of at least"),
        ("unexpected_limit = 8.000", 1, "expected a size"),
        ("log = 'info'\ntransport = 'tcp'", 2, "did you mean transports?"),
        ("\n\nlog: info", 3, "name = value"),
        ("log = 'info'\nLOG = 'warn'", 2, "already set on line 1"),
        ("[tcp]\n\nbuffer = 'big'", 3, "tcp.buffer cannot be \"big\""),
        ("[tcp]\nport_rnage = 1", 2, "did you mean port_range?"),
        ("[tcp]\nlog = 'info'", 2, "above the first table"),
        ("[tcp.eth0]\nbuffer = 1", 1, "nested too deeply"),
        ("[tpc]\nbuffer = 1", 2, "did you mean tcp?"),
        ("[log]\nlevel = 'info'", 2, "not a table"),
        ("\ntransports = 'tcp,shm'", 2, "did you mean mm?"),
        ("transports = 'ib'", 1, "did you mean rc_verbs,ud_verbs?"),
        ("transports = 'RoCE'", 1, "did you mean rc_verbs,ud_verbs?"),
        ("route = 'ud'", 1, "did you mean ud_verbs?"),
        ("UCX_TLS=rc,sm", 1, "`laneway config --from-ucx`"),
        ("\nexport UCX_TLS=rc,sm", 2, "`laneway config --from-ucx`"),
        ("[tcp]\nUCX_TCP_PORT_RANGE=5000", 2, "`laneway config --from-ucx`"),
        ("[Grace]\nCPU model=Grace\nUCX_TLS=sm", 2, "`laneway config --from-ucx`"),
        ("LANEWAY_LOG=info", 1, "did you mean log?"),
        ("route = 'ofer'", 1, "did you mean offer?"),
        ("plugin_path = '~/plugins'", 1, "not expanded"),
    ] {
        assert_refused(from_file(text), &[&format!("site.toml:{line}: "), words]);
    }
    assert_refused(from_file(b"plugin_path = '/caf\xe9'"), &["site.toml:1: ", "UTF-8"]);
}

#[test]
fn a_mistake_in_a_variable_names_it() {
    for (name, value, words) in [
        ("LANEWAY_LOG", "loud", "off, error"),
        ("LANEWAY_TRANSPORTS", "pigeon", "there are self, mm, tcp"),
        ("LANEWAY_TRANSPORT", "tcp", "did you mean LANEWAY_TRANSPORTS?"),
        ("LANEWAY_TCP_PORT_RANGE", "9-1", "5000-5100"),
        ("LANEWAY_TCP_PORTRANGE", "1", "did you mean port_range?"),
        ("LANEWAY_TPC_PORT_RANGE", "1", "did you mean LANEWAY_TCP_PORT_RANGE?"),
        ("LANEWAY_PLUGIN_PATH", ".", "absolute"),
        ("LANEWAY_CONFIG", "/dev/null/absent.toml", "absent.toml"),
    ] {
        assert_refused(from_variables(&[(name, value)]), &[&format!("{name}: "), words]);
    }
}

#[test]
fn names_of_plugins_that_are_not_here_are_warnings() {
    let warnings = checked(from_file("transports = '^gdr_copy'\n[dc_mlx5]\na = 1\nb = 2")).unwrap();
    assert!(matches!(&warnings[..], [a, b] if a.contains("gdr_copy") && b.contains("dc_mlx5")), "{warnings:?}");
    let variables = [("LANEWAY_CUDA_IPC_CACHE", "n"), ("LANEWAY_TEST_LOG", "x"), ("LANEWAY_LOG", ""), ("LOG", "x")];
    let warnings = checked(from_variables(&variables)).unwrap();
    assert!(matches!(&warnings[..], [only] if only.starts_with("LANEWAY_CUDA_IPC_CACHE: ")), "{warnings:?}");
}

#[test]
fn a_mistake_under_the_heading_is_a_warning_and_the_rest_is_read() {
    for (line, words) in [
        ("max_rails = 0", "max_rails cannot be"),
        ("transport = tcp", "did you mean transports?"),
        ("transports = 'tcp,tpc'", "did you mean tcp?"),
        ("route = ofer", "did you mean offer?"),
    ] {
        let settings = from_file(format!("[laneway]\n{line}\nlog = info"));
        assert_eq!(settings.as_ref().unwrap().log(), "info");
        let warnings = checked(settings).unwrap();
        assert!(
            matches!(&warnings[..], [only] if only.contains("site.toml:2: ") && only.contains(words)),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_table_that_no_plugin_owns_opens_and_is_told_what_was_probably_meant() {
    for (text, words) in [
        ("[general]\nlog = info\nmax_rails = 1", "move log, max_rails above the first table"),
        ("[lanway]\ntransports = tcp\nother = 1", "move transports above the first table"),
        ("[ib]\ngid_index = 3", "did you mean [rc_verbs] and [ud_verbs]?"),
        ("[costs]\nplugin = mm", "[[cost]]"),
        ("[Grace]\nUCX_TLS = sm", "`laneway config --from-ucx`"),
    ] {
        let settings = from_file(text);
        assert_eq!(settings.as_ref().unwrap().log(), "warn");
        let warnings = checked(settings).unwrap();
        assert!(matches!(&warnings[..], [only] if only.contains(words)), "{warnings:?}");
    }
}

#[test]
fn two_underscores_mark_off_a_plugin_whose_name_extends_another() {
    let settings = from_variables(&[("LANEWAY_TCP_FAST__BUFFER", "2k")]).unwrap();
    let buffers = ["tcp", "tcp_fast"].map(|plugin| settings.plugin_values(plugin, &TCP).unwrap()[1].number);
    assert_eq!(buffers, [1024, 2048]);
}

#[test]
fn the_plugin_path_never_leads_to_the_working_directory() {
    let settings = from_variables(&[("LANEWAY_PLUGIN_PATH", ":/a::/b c:")]).unwrap();
    assert_eq!(settings.plugin_path(), ["/a", "/b c"].map(PathBuf::from));
    let folder = tempdir().unwrap();
    let settings = from_path(&write(&folder, "site.toml", "plugin_path = ['lib', '', '/a:b']")).unwrap();
    assert_eq!(settings.plugin_path(), [folder.path().join("lib"), "/a:b".into()]);
}

#[test]
fn pipes_folders_and_huge_files_are_refused_at_once() {
    let folder = tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(from_path(&pipe)).unwrap());
    assert_refused(receiver.recv_timeout(Duration::from_secs(10)).unwrap(), &["pipe", "not a regular file"]);
    assert_refused(from_path(folder.path()), &["not a regular file"]);
    assert_refused(from_file(vec![b'#'; (1 << 20) + 1]), &["1 MiB"]);
    assert_refused(from_file(format!("log = {}", "[".repeat(100_000))), &["site.toml:1: "]);
}

#[test]
fn a_damaged_file_is_read_or_refused_by_name() {
    let whole = "devices = ['^a[0-3]*', \"é\"] # x\nroute = mm/put\nclose_timeout = 1.5s\n[tcp]\nbuffer = 8k\n";
    let (mut random, folder) = (fastrand::Rng::with_seed(1), tempdir().unwrap());
    for _ in 0..1000 {
        let mut bytes = whole.as_bytes().to_vec();
        for _ in 0..3 {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() { random.u8(..) } else { bytes[random.usize(..bytes.len())] };
        }
        if let Err(error) = checked(from_path(&write(&folder, "site.toml", bytes))) {
            assert!(error.to_string().contains("site.toml:"), "{error}");
        }
    }
}
