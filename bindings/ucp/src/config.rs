//! UCX's settings, as a client reads and changes them.

use std::path::Path;

use laneway_config::ucx::Config;

use crate::abi::*;
use crate::status::{given, status};

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Place<*mut Config>) -> Status {
    status(|| {
        let (prefix, file) = (prefix.get(), file.get());
        let read = Config::read(prefix.as_deref(), file.as_deref().map(Path::new))?;
        config.set(Box::into_raw(Box::new(read)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Option<Box<Config>>) {
    drop(config);
}

/// A name with no meaning here succeeds: UCC gives up at any failure.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: Option<&mut Config>, name: Text, value: Text) -> Status {
    status(|| {
        given(config, "configuration")?.modify(&given(name.get(), "name")?, &given(value.get(), "value")?)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: Option<&Config>, file: File, title: Text, flags: u32) {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        file.write(&format!("#\n# {}\n#\n", title.get().unwrap_or_default().escape_debug()));
    }
    if let Some(config) = config.filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
        // Clients split this into lines, and each of those at its first `=`.
        let line = |(name, value): (&str, &str)| format!("UCX_{name}={value}").replace('\n', " ") + "\n";
        file.write(&config.values().into_iter().map(line).collect::<String>());
    }
}
