//! `cargo run -p laneway-headers` brings the generated files up to date.

fn main() -> std::io::Result<()> {
    for (file, text) in laneway_headers::generate() {
        if std::fs::read_to_string(&file).ok().as_ref() != Some(&text) {
            std::fs::write(&file, text)?;
            println!("wrote {}", file.display());
        }
    }
    Ok(())
}
