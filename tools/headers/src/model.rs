//! What an interface declares, under its Rust names.

use std::collections::HashMap;

use heck::{ToShoutySnakeCase, ToSnakeCase};

#[derive(Clone)]
pub enum Type {
    Named(String),
    /// A structure with a type parameter, which C has one of for all.
    Generic(String, Box<Type>),
    Pointer {
        to: Box<Type>,
        is_const: bool,
    },
    Array(Box<Type>, usize),
    Function(Signature),
}

#[derive(Clone)]
pub struct Signature {
    pub parameters: Vec<(String, Type)>,
    pub answer: Box<Type>,
}

pub struct Field {
    pub name: String,
    pub docs: String,
    pub of: Type,
}

pub enum Shape {
    Constant(i128, Type),
    Alias(Type),
    Structure(Vec<Field>),
    /// A type that C holds only by pointer.
    Opaque,
    Function(Signature),
    /// A type that C knows only by its constants.
    Namespace,
}

pub struct Item {
    pub name: String,
    /// The type that a constant belongs to.
    pub owner: Option<String>,
    pub docs: String,
    pub shape: Shape,
}

#[derive(Default)]
pub struct Interface {
    pub prefix: &'static str,
    pub items: Vec<Item>,
    /// The docs of methods, by `Type::method`.
    pub contracts: HashMap<String, String>,
}

/// A primitive's name in C, and its size on a 64-bit system.
pub fn primitive(name: &str) -> Option<(String, usize)> {
    let (name, size) = match name {
        "c_void" | "T" => ("void", 0),
        "c_char" => ("char", 1),
        "f64" => ("double", 8),
        "usize" => ("size_t", 8),
        _ => {
            let bits: usize = name.strip_prefix(['u', 'i'])?.parse().ok()?;
            return Some((format!("{}int{bits}_t", if name.starts_with('u') { "u" } else { "" }), bits / 8));
        }
    };
    Some((name.into(), size))
}

impl Interface {
    pub fn find(&self, name: &str) -> Option<&Item> {
        self.items.iter().find(|item| item.name == name && item.owner.is_none())
    }

    pub fn type_name(&self, name: &str) -> String {
        let own = || format!("{}_{}", self.prefix, name.trim_start_matches("Raw").to_snake_case());
        primitive(name).map_or_else(own, |(name, _)| name)
    }

    pub fn name_of(&self, item: &Item) -> String {
        match item.shape {
            Shape::Constant(..) => {
                let words = [Some(self.prefix), item.owner.as_deref(), Some(&item.name)].into_iter().flatten();
                words.map(str::to_shouty_snake_case).collect::<Vec<_>>().join("_")
            }
            Shape::Function(_) => item.name.clone(),
            _ => self.type_name(&item.name),
        }
    }

    /// A type's size and alignment on a 64-bit system.
    pub fn measure(&self, of: &Type) -> (usize, usize) {
        let name = match of {
            Type::Pointer { .. } | Type::Function(_) => return (8, 8),
            Type::Array(of, count) => {
                let (size, alignment) = self.measure(of);
                return (size * count, alignment);
            }
            Type::Named(name) | Type::Generic(name, _) => name,
        };
        match (primitive(name), self.find(name).map(|item| &item.shape)) {
            (Some((_, size)), _) => (size, size),
            (_, Some(Shape::Alias(of))) => self.measure(of),
            (_, Some(Shape::Structure(fields))) => {
                let (end, widest) = fields
                    .iter()
                    .map(|field| self.measure(&field.of))
                    .fold((0_usize, 1), |(end, widest), (size, alignment)| {
                        (end.next_multiple_of(alignment) + size, alignment.max(widest))
                    });
                (end.next_multiple_of(widest), widest)
            }
            _ => panic!("{name} has no layout in C"),
        }
    }

    /// The items in their own order, except that a type comes before its first use and its constants follow it.
    pub fn in_order(&self) -> Vec<&Item> {
        let mut ordered = Vec::new();
        self.items.iter().filter(|item| item.owner.is_none()).for_each(|item| self.place(item, &mut ordered));
        ordered
    }

    fn place<'a>(&'a self, item: &'a Item, ordered: &mut Vec<&'a Item>) {
        if ordered.iter().any(|&placed| std::ptr::eq(placed, item)) {
            return;
        }
        match &item.shape {
            Shape::Alias(of) => self.place_type(of, ordered),
            Shape::Structure(fields) => fields.iter().for_each(|field| self.place_type(&field.of, ordered)),
            Shape::Function(signature) => self.place_type(&Type::Function(signature.clone()), ordered),
            _ => {}
        }
        ordered.push(item);
        ordered.extend(self.items.iter().filter(|constant| constant.owner.as_ref() == Some(&item.name)));
    }

    fn place_type<'a>(&'a self, of: &Type, ordered: &mut Vec<&'a Item>) {
        match of {
            Type::Named(name) if primitive(name).is_some() => {}
            Type::Named(name) | Type::Generic(name, _) => {
                self.place(self.find(name).unwrap_or_else(|| panic!("C does not know the type {name}")), ordered);
            }
            Type::Pointer { to: of, .. } | Type::Array(of, _) => self.place_type(of, ordered),
            Type::Function(Signature { parameters, answer }) => {
                parameters.iter().map(|(_, of)| of).chain([&**answer]).for_each(|of| self.place_type(of, ordered));
            }
        }
    }
}
