//! Writing a Fortran module.

use crate::model::{Field, Interface, Item, Shape, Signature, Type, primitive};
use crate::prose::wrap;

/// The parameters that may be null, which Fortran leaves out.
const OPTIONAL: [&str; 2] = ["options", "outcome"];

/// Fills a template's `@DECLARATIONS@` and `@FUNCTIONS@`.
pub fn module(interface: &Interface, template: &str) -> String {
    let (mut constants, mut types, mut functions) = (String::new(), String::new(), String::new());
    for item in interface.in_order() {
        let name = interface.name_of(item);
        match &item.shape {
            // Fortran has no unsigned integers, so all ones read as -1.
            Shape::Constant(value, of) => {
                constants += &format!("    {}, parameter :: {name} = {}\n", spell(interface, of), *value as i64);
            }
            Shape::Structure(fields) => {
                let fields: String = fields.iter().map(|field| component(interface, item, field)).collect();
                types += &format!("\n    type, bind(c) :: {name}\n{fields}    end type\n");
            }
            Shape::Function(signature) => functions += &function(interface, &name, signature),
            _ => {}
        }
    }
    template
        .replace("@DECLARATIONS@", (constants + &types).trim_end())
        .replace("@FUNCTIONS@", functions.trim_matches('\n'))
}

/// The Fortran type of a value.
fn spell(interface: &Interface, of: &Type) -> String {
    match of {
        Type::Pointer { .. } => "type(c_ptr)".into(),
        Type::Function(_) => "type(c_funptr)".into(),
        Type::Array(of, _) => spell(interface, of),
        Type::Named(name) | Type::Generic(name, _) => match (primitive(name), interface.find(name)) {
            (Some((name, _)), _) if name == "char" => "character(kind=c_char)".into(),
            (Some((name, _)), _) => format!("integer(c_{})", name.trim_start_matches('u')),
            (_, Some(Item { shape: Shape::Alias(of), .. })) => spell(interface, of),
            _ => format!("type({})", interface.type_name(name)),
        },
    }
}

/// A field, which starts as zero unless it is the structure's own size.
fn component(interface: &Interface, owner: &Item, Field { name, of, .. }: &Field) -> String {
    let spelt = spell(interface, of);
    let extent = if let Type::Array(_, count) = of { format!("({count})") } else { String::new() };
    let start = match spelt.strip_prefix("type(").and_then(|it| it.strip_suffix(')')) {
        Some(inner) => inner.strip_prefix("c_").map_or_else(|| format!("{inner}()"), |kind| format!("c_null_{kind}")),
        None if name == "size" => interface.measure(&Type::Named(owner.name.clone())).0.to_string(),
        None => "0".into(),
    };
    format!("        {spelt} :: {name}{extent} = {start}\n")
}

fn function(interface: &Interface, name: &str, Signature { parameters, answer }: &Signature) -> String {
    let is_opaque = |of: &Type| match of {
        Type::Named(name) => {
            name == "c_void" || interface.find(name).is_some_and(|it| matches!(it.shape, Shape::Opaque))
        }
        _ => false,
    };
    let names: Vec<_> = parameters.iter().map(|(name, _)| name.as_str()).collect();
    let head = format!("function {name}({}) bind(c)", names.join(", "));
    let mut lines =
        vec![wrap("        ", "                ", head.split(' ')).join(" &\n"), "            import".into()];
    for (at, (name, of)) in parameters.iter().enumerate() {
        lines.push(match of {
            Type::Pointer { to, is_const } if !is_opaque(to) => {
                let (spelt, intent) = (spell(interface, to), if *is_const { "in" } else { "inout" });
                let optional = if OPTIONAL.contains(&name.as_str()) { ", optional" } else { "" };
                let is_array =
                    spelt.starts_with("character") || name.ends_with("counts") || names.get(at + 1) == Some(&"count");
                format!(
                    "            {spelt}, intent({intent}){optional} :: {name}{}",
                    if is_array { "(*)" } else { "" }
                )
            }
            _ => format!("            {}, value :: {name}", spell(interface, of)),
        });
    }
    format!("\n{}\n            {} :: {name}\n        end function\n", lines.join("\n"), spell(interface, answer))
}
