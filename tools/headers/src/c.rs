//! Writing a C header.

use crate::model::{Interface, Item, Shape, Signature, Type};
use crate::prose::wrap;

/// Names that C or C++ keeps for itself, which get an underscore.
const KEYWORDS: [&str; 4] = ["class", "default", "new", "register"];

/// Fills a template's `@DECLARATIONS@` and `@SIZES@`.
pub fn header(interface: &Interface, template: &str) -> String {
    let items = interface.in_order();
    let declarations: String = items.iter().map(|item| declaration(interface, item)).collect();
    let sizes = items.iter().filter(|item| matches!(item.shape, Shape::Structure(_))).map(|item| {
        let (size, _) = interface.measure(&Type::Named(item.name.clone()));
        format!("{}_HAS_SIZE({}, {size});\n", interface.prefix.to_uppercase(), interface.name_of(item))
    });
    template.replace("@DECLARATIONS@", declarations.trim()).replace("@SIZES@", sizes.collect::<String>().trim())
}

fn declaration(interface: &Interface, item: &Item) -> String {
    let (name, docs) = (interface.name_of(item), comment("", &interface.docs_of(item)));
    match &item.shape {
        Shape::Constant(value, _) if *value < 0 => format!("{docs}#define {name} ({value})\n"),
        Shape::Constant(value, _) if *value > i32::MAX.into() => format!("{docs}#define {name} {value:#x}u\n"),
        Shape::Constant(value, _) => format!("{docs}#define {name} {value}\n"),
        Shape::Alias(of) => format!("\n{docs}{}", statement("", &format!("typedef {}", declare(interface, of, &name)))),
        Shape::Opaque => format!("\n{docs}typedef struct {name} {name};\n"),
        Shape::Namespace => format!("\n{docs}\n"),
        Shape::Function(signature) => format!("\n{docs}{}", statement("", &function(interface, signature, &name))),
        Shape::Structure(fields) => {
            let fields = fields.iter().map(|field| {
                let gap = if matches!(field.of, Type::Function(_)) { "\n" } else { "" };
                let docs = comment("    ", &interface.prose(&field.docs));
                format!("{gap}{docs}{}", statement("    ", &declare(interface, &field.of, &field.name)))
            });
            format!("\n{docs}typedef struct {name} {{\n{}}} {name};\n", fields.collect::<String>())
        }
    }
}

/// C's declaration of `name`, which grows outwards with each pointer or array.
fn declare(interface: &Interface, of: &Type, name: &str) -> String {
    let name = if KEYWORDS.contains(&name) { format!("{name}_") } else { name.into() };
    match of {
        Type::Named(named) => format!("{} {name}", interface.type_name(named)),
        Type::Generic(named, of) => {
            format!("{} /* of {} */ {name}", interface.type_name(named), declare(interface, of, "").trim())
        }
        Type::Pointer { to, is_const: false } => declare(interface, to, &format!("*{name}")),
        Type::Pointer { to, .. } if matches!(**to, Type::Pointer { .. }) => {
            declare(interface, to, &format!("const *{name}"))
        }
        Type::Pointer { to, .. } => format!("const {}", declare(interface, to, &format!("*{name}"))),
        Type::Array(of, count) => declare(interface, of, &format!("{name}[{count}]")),
        Type::Function(signature) => function(interface, signature, &format!("(*{name})")),
    }
}

fn function(interface: &Interface, signature: &Signature, name: &str) -> String {
    let parameters: Vec<_> = signature.parameters.iter().map(|(name, of)| declare(interface, of, name)).collect();
    let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    declare(interface, &signature.answer, &format!("{name}({parameters})"))
}

/// Ends a statement, and breaks it between parameters.
fn statement(indent: &str, text: &str) -> String {
    wrap(indent, &format!("{indent}    "), text.split_inclusive(", ").map(str::trim_end)).join("\n") + ";\n"
}

fn comment(indent: &str, text: &str) -> String {
    let lead = format!("{indent} * ");
    let paragraphs = text.split("\n\n").map(|paragraph| wrap(&lead, &lead, paragraph.split_whitespace()).join("\n"));
    let body = paragraphs.collect::<Vec<_>>().join(&format!("\n{indent} *\n"));
    match body.lines().count() {
        0 => String::new(),
        1 => format!("{indent}/* {} */\n", &body[lead.len()..]),
        _ => format!("{indent}/*\n{body}\n{indent} */\n"),
    }
}
