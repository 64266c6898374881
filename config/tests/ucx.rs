//! UCX's settings as job scripts and site files hold them.

use std::fs;
use std::path::Path;

use laneway_config::Error;
use laneway_config::ucx::Config;
use laneway_plugin_api::{Setting, SettingKind};

fn read(variables: &[(&str, &str)]) -> Result<Config, Error> {
    Config::read_from(None, None, variables.iter().copied())
}

/// Laneway's settings for everything in force, as `name=value` with spaces between.
fn translated(config: &Config) -> String {
    let settings = config.entries().into_iter().flat_map(|entry| entry.settings);
    settings.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

fn assert_meanings(name: &str, cases: &[(&str, &str)]) {
    for (typed, meant) in cases {
        assert_eq!(translated(&read(&[(name, typed)]).unwrap()), *meant, "{name}={typed}");
    }
}

fn from_file(text: impl AsRef<[u8]>) -> Result<Config, Error> {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("ucx.conf"), text).unwrap();
    read(&[("HOME", home.path().to_str().unwrap())])
}

#[test]
fn transport_lists_mean_what_they_do_to_ucx() {
    let cases = [
        ("all", "transports=all"),
        ("rc,sm,self", "transports=rc_verbs,ud_verbs,mm,self"),
        ("rc_x", "transports=rc_verbs,ud_verbs"),
        ("ud_x,sm,self", "transports=ud_verbs,mm,self"),
        ("ud,ud_v,ud_verbs,ud_mlx5", "transports=ud_verbs"),
        ("^ud", "transports=^ud_verbs,^ud_mlx5"),
        ("^rc", "transports=^rc_verbs,^rc_mlx5"),
        ("^rc_x,dc,ud_x", "transports=^rc_mlx5,^dc_mlx5,^ud_mlx5"),
        ("knem,dc_x", "transports=rc_verbs,ud_verbs"),
        ("mm,knem,cma,dc_mlx5,dc_x,self", "transports=mm,rc_verbs,ud_verbs,self"),
        ("posix,cma,ib", "transports=mm,rc_verbs,ud_verbs,libfabric libfabric.providers=efa"),
        ("posix,self", "transports=mm,self mm.cross_memory=off"),
        ("tcp,sockcm,cuda_copy,rc,cuda_ipc", "transports=tcp,cuda_copy,rc_verbs,ud_verbs,cuda_ipc"),
        ("tcp,cuda,cuda_copy", "transports=tcp,cuda_copy,cuda_ipc,gdr_copy"),
        ("^posix", "transports=^mm"),
        ("^cma", "transports=all mm.cross_memory=off"),
        ("^xpmem,knem", "transports=all"),
        ("^cuda_ipc,cuda_copy", "transports=^cuda_ipc,^cuda_copy"),
        ("^ib,ud:aux", "transports=^rc_verbs,^rc_mlx5,^dc_mlx5,^ud_verbs,^ud_mlx5,^libfabric"),
        ("srd,sm", "transports=libfabric,mm libfabric.providers=efa"),
        ("ib,srd", "transports=rc_verbs,ud_verbs,libfabric libfabric.providers=efa"),
        ("ib,^srd", "transports=rc_verbs,ud_verbs,libfabric,^libfabric libfabric.providers=efa"),
        ("^srd", "transports=^libfabric"),
        ("rocm,rocm_gdr,tcp", "transports=rocm_copy,rocm_ipc,tcp"),
        ("^rocm", "transports=^rocm_copy,^rocm_ipc"),
        ("^rocm_ipc,rocm_gdr", "transports=^rocm_ipc"),
        ("sockcm", "transports=^all"),
    ];
    assert_meanings("UCX_TLS", &cases);
}

#[test]
fn no_transport_list_opts_into_a_plugin_that_has_met_no_adapter() {
    for name in "all ib rc rc_v rc_verbs rc_x rc_mlx5 dc dc_x dc_mlx5 ud ud_x ud_mlx5 \\rc_mlx5 RC-MLX5".split(' ') {
        let settings = read(&[("UCX_TLS", name)]).unwrap().settings_alone().unwrap();
        assert!(settings.transports().allows("ud_verbs"), "{name}");
        assert!(!["rc_mlx5", "dc_mlx5", "ud_mlx5"].iter().any(|plugin| settings.transports().names(plugin)), "{name}");
    }
}

#[test]
fn transport_lists_that_ucx_misreads_mean_what_was_meant() {
    let cases = [
        ("^posix,^tcp", "transports=^mm,^tcp"),
        ("rc_v,sm,^cuda_ipc", "transports=rc_verbs,ud_verbs,mm,^cuda_ipc"),
        ("sm,^cma", "transports=mm mm.cross_memory=off"),
        ("tcp, sm", "transports=tcp,mm"),
        ("TCP", "transports=tcp"),
        ("\"tcp\"", "transports=tcp"),
        ("tcp,,self", "transports=tcp,self"),
    ];
    assert_meanings("UCX_TLS", &cases);
}

#[test]
fn what_has_no_plugin_here_is_noted_once_and_is_no_error() {
    let config = read(&[("UCX_TLS", "ugni,ze,tcp"), ("UCX_IB_SL", "3"), ("UCX_TCP_PORT_RANGE", "5000:5100")]).unwrap();
    let settings = config.settings_alone().unwrap();
    assert_eq!(settings.check_plugins(&["tcp", "mm"]).unwrap(), ["UCX_TLS: no plugin here is named ugni or ze"]);
    assert!(settings.transports().allows("ze"));
    assert_eq!(settings.plugin_values("rc_verbs", &[]), Ok(Vec::new()));
    let ports = settings.plugin_values("tcp", &[Setting::new("port_range", SettingKind::Ports, "0", "")]);
    assert_eq!(ports.map(|it| (it[0].number, it[0].last)), Ok((5000, 5100)));
}

#[test]
fn devices_take_adapters_ports_and_patterns() {
    let devices = |text| read(&[("UCX_NET_DEVICES", text)]).unwrap().settings_alone().unwrap().devices().clone();
    for text in ["all", "mlx5_0:1", "mlx5_0", "eth0,mlx5_0:1", "^docker0", "mlx5_[0-3]:1", "mlx5_*"] {
        assert!(devices(text).allows("mlx5_0:1"), "{text}");
        assert_eq!(devices(text).allows("docker0"), text == "all", "{text}");
    }
}

#[test]
fn values_are_read_as_people_type_them() {
    let sizes = ["8192", "8k", "8K", "8kb", "8KiB", "8 k", "intra:8k,inter:8kb"];
    let thresholds = [
        ("inf", "rendezvous_threshold=inf"),
        ("intra:16kb,inter:128kb", "rendezvous_threshold=128KiB local_rendezvous_threshold=16KiB"),
        ("auto,intra:1k", "rendezvous_threshold=auto local_rendezvous_threshold=1KiB"),
        ("intra:1024", "rendezvous_threshold=auto local_rendezvous_threshold=1KiB"),
        ("inter:1.5M", "rendezvous_threshold=1536KiB local_rendezvous_threshold=auto"),
    ];
    for (typed, meant) in sizes.map(|size| (size, "rendezvous_threshold=8KiB")).into_iter().chain(thresholds) {
        assert_meanings("UCX_RNDV_THRESH", &[(typed, &format!("{meant} steer_accesses=false"))]);
    }
    assert_meanings("UCX_RNDV_THRESH", &[("AUTO", "rendezvous_threshold=auto")]);
    for (typed, time) in [("20", "20s"), ("1.5s", "1500ms"), ("1h", "3600s"), ("20000000.00us", "20s")] {
        let meant = ["tcp", "rc_verbs", "rc_mlx5", "dc_mlx5", "ud_verbs", "ud_mlx5"]
            .map(|plugin| format!("{plugin}.keepalive={time}"));
        assert_meanings("UCX_KEEPALIVE_INTERVAL", &[(typed, &meant.join(" ")), ("inf", "")]);
    }
    assert_meanings("UCX_LOG_LEVEL", &[("DIAG", "log=info"), ("req", "log=trace")]);
    assert_meanings("UCX_MAX_RNDV_LANES", &[("2", "max_rails=2")]);
    assert_meanings("UCX_RNDV_FRAG_MEM_TYPE", &[("cuda", "staging_memory=cuda"), ("host,cuda", "staging_memory=auto")]);
    assert_meanings(
        "UCX_IB_PKEY",
        &[("0x10", "rc_verbs.pkey=16 rc_mlx5.pkey=16 dc_mlx5.pkey=16 ud_verbs.pkey=16 ud_mlx5.pkey=16"), ("auto", "")],
    );
    let off = "rc_verbs.gpu_direct=off rc_mlx5.gpu_direct=off dc_mlx5.gpu_direct=off ud_verbs.gpu_direct=off \
               ud_mlx5.gpu_direct=off";
    assert_meanings("UCX_IB_GPU_DIRECT_RDMA", &[("n", off), ("FALSE", off), ("try", "")]);
}

#[test]
fn a_forced_scheme_leaves_small_messages_eager_and_accesses_alone() {
    let schemes = [
        ("get_zcopy", "route=pull rendezvous_threshold=16KiB steer_accesses=false"),
        ("am", "route=frames steer_accesses=false"),
    ];
    assert_meanings("UCX_RNDV_SCHEME", &schemes);
    let both = read(&[("UCX_RNDV_SCHEME", "put_zcopy"), ("UCX_RNDV_THRESH", "1k")]).unwrap();
    assert_eq!(translated(&both), "route=push steer_accesses=false rendezvous_threshold=1KiB steer_accesses=false");
}

#[test]
fn an_unknown_name_is_listed_and_a_bad_value_names_its_variable() {
    let config = read(&[("UCX_MEMTYPE_CACHE", "n"), ("UCX_NEW_THING", "?"), ("PATH", "/bin")]).unwrap();
    let lines: Vec<_> = config.entries().iter().map(ToString::to_string).collect();
    assert_eq!(
        lines,
        ["UCX_MEMTYPE_CACHE=n: no effect: this work-around is not needed", "UCX_NEW_THING=?: no meaning here"]
    );
    for (name, value) in [("UCX_RNDV_THRESH", "8x"), ("UCX_TLS", "tcp,^"), ("UCX_TLS", "a/b"), ("UCX_IB_SL", "high")] {
        let error = read(&[(name, value)]).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{name}: {name} cannot be {value:?}; expected ")), "{error}");
    }
}

#[test]
fn each_source_wins_over_those_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let site = folder.path().join("site");
    fs::create_dir(&site).unwrap();
    fs::write(folder.path().join("ucx.conf"), "UCX_MAX_RNDV_RAILS=1").unwrap();
    fs::write(site.join("ucx.conf"), "UCX_MAX_RNDV_LANES=2").unwrap();
    let sources = [
        ("HOME", folder.path().to_str().unwrap()),
        ("UCX_CONFIG_DIR", site.to_str().unwrap()),
        ("UCX_MAX_RNDV_RAILS", "3"),
        ("UCX_MPI_MAX_RNDV_RAILS", "4"),
    ];
    let rails = |config: &Config| config.settings_alone().unwrap().max_rails();
    let with = |prefix, sources: &[(&str, &str)]| Config::read_from(prefix, None, sources.iter().copied()).unwrap();
    for count in 1..=4 {
        assert_eq!(rails(&with(Some("MPI"), &sources[..count])), count);
    }
    assert_eq!(rails(&with(Some("OSHMEM"), &sources)), 3);
    assert_eq!(rails(&with(Some("MPI"), &[sources[2], ("MPI_UCX_MAX_RNDV_RAILS", "7")])), 7);

    let mut config = with(Some("MPI"), &sources);
    assert_eq!(config.modify("MAX_RNDV_RAILS", "5"), Ok(true));
    assert!(config.modify("MAX_RNDV_RAILS", "many").is_err());
    assert_eq!(config.modify("MEMTYPE_COPY_ENABLE", "no"), Ok(false));
    assert_eq!(rails(&config), 5);
}

#[test]
fn a_file_is_read_however_it_was_written() {
    let clean = "UCX_TLS=tcp,self\nUCX_NET_DEVICES=mlx5_0:1\n";
    let forms = [
        "\u{feff}UCX_TLS = tcp,self\r\nUCX_NET_DEVICES: mlx5_0:1\r\n",
        "# site\n[net]\n  export UCX_TLS=\"tcp,self\"  # no RDMA\n; why\n\tucx_net_devices='mlx5_0:1';\n",
        "UCX_TLS=rc\nUCX_TLS=tcp,self ; again\nUCX_LOG_LEVEL=\nUCX_NET_DEVICES=mlx5_0:1",
    ];
    assert_eq!(translated(&from_file(clean).unwrap()), "transports=tcp,self devices=mlx5_0:1");
    for text in forms {
        assert_eq!(translated(&from_file(text).unwrap()), translated(&from_file(clean).unwrap()), "{text}");
    }
    let error = from_file("\nUCX_TLS tcp\n").unwrap_err().to_string();
    assert!(error.contains("ucx.conf:2: cannot read \"UCX_TLS tcp\""), "{error}");
}

#[test]
fn a_section_applies_only_where_its_conditions_hold() {
    let text = "[any]\nCPU vendor=*\nUCX_TLS=tcp\n[other]\nUCX_TLS=rc\ncpu model=*\nProduct name=no such*\n\
                [plain]\nUCX_LOG_LEVEL=info";
    assert_eq!(translated(&from_file(text).unwrap()), "transports=tcp log=info");
}

#[test]
fn the_atomic_mode_chooses_who_does_atomics_or_leaves_that_open() {
    let wants = |mode| read(&[("UCX_ATOMIC_MODE", mode)]).ok().map(|config| config.wants_adapter_atomics());
    assert_eq!(
        ["Device", "cpu", "guess", "", "nic"].map(wants),
        [Some(Some(true)), Some(Some(false)), Some(None), Some(None), None]
    );
}

#[test]
fn the_layer_learns_where_to_log_and_whether_to_print_tables() {
    let config = read(&[("UCX_LOG_FILE", "/logs/%p.txt"), ("UCX_PROTO_INFO", "used")]).unwrap();
    assert_eq!(config.log_file().as_deref(), Some(Path::new(&format!("/logs/{}.txt", std::process::id()))));
    assert!(config.prints_tables() && read(&[("UCX_LOG_LEVEL", "debug")]).unwrap().prints_tables());
    assert!(!read(&[("UCX_PROTO_INFO", "n")]).unwrap().prints_tables() && !read(&[]).unwrap().prints_tables());
}

#[test]
fn only_the_layer_lets_a_job_past_yama_unasked() {
    let declared = [Setting::new("allow_job", SettingKind::Switch, "false", "")];
    let allows = |it: laneway_config::Settings| it.plugin_values("mm", &declared).unwrap()[0].number == 1;
    assert!(allows(read(&[]).unwrap().settings().unwrap()) && !allows(Default::default()));
}

#[test]
fn the_native_settings_take_nothing_from_ucx() {
    let settings = laneway_config::Settings::load_from(Path::new("/dev/null"), [("UCX_TLS", "tcp")]).unwrap();
    assert_eq!(settings.transports().to_string(), "all");
}

#[test]
fn every_name_has_one_value_which_is_its_default_until_it_is_set() {
    let unset = read(&[]).unwrap();
    assert_eq!(["TLS", "NET_DEVICES", "RNDV_THRESH"].map(|name| unset.values()[name]), ["all", "all", "auto"]);
    let mut explicit = unset.clone();
    for (name, value) in unset.values() {
        explicit.modify(name, value).unwrap();
    }
    let shown = |config: &Config| {
        let settings = config.settings_alone().unwrap();
        (settings.transports().to_string(), settings.max_rails(), settings.staging_memory().map(String::from))
    };
    assert_eq!(shown(&explicit), shown(&unset));

    let variables = [("UCX_TLS", "tcp"), ("MPI_UCX_TLS", "sm"), ("UCX_MAX_RNDV_LANES", "2"), ("UCX_SEG_SIZE", "2M")];
    let mut config = Config::read_from(Some("MPI"), None, variables).unwrap();
    config.modify("SEG_SIZE", "3M").unwrap();
    let names = ["TLS", "MAX_RNDV_LANES", "MAX_RNDV_RAILS", "SEG_SIZE"];
    assert_eq!(names.map(|name| config.values()[name]), ["sm", "2", "2", "3M"]);
}
