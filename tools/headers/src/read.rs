//! Reading an interface from Rust source.

use std::path::PathBuf;

use syn::{Attribute, Expr, Lit, Meta, Visibility};

use crate::model::{Field, Interface, Item, Shape, Signature, Type};

impl Interface {
    /// Takes the public items of these files that C can use.
    pub fn read(prefix: &'static str, files: &[PathBuf]) -> Interface {
        let mut interface = Interface { prefix, ..Interface::default() };
        for file in files {
            let text = std::fs::read_to_string(file).unwrap_or_else(|cause| panic!("{file:?}: {cause}"));
            let parsed = syn::parse_file(&text).unwrap_or_else(|cause| panic!("{file:?}: {cause}"));
            parsed.items.iter().for_each(|item| interface.take(item));
        }
        let is_owner = |name: &str| interface.items.iter().any(|item| item.owner.as_deref() == Some(name));
        let is_wanted = |item: &Item| !matches!(item.shape, Shape::Namespace) || is_owner(&item.name);
        let mut wanted = interface.items.iter().map(is_wanted).collect::<Vec<_>>().into_iter();
        interface.items.retain(|_| wanted.next() == Some(true));
        interface
    }

    fn add(&mut self, owner: Option<&str>, name: &syn::Ident, attributes: &[Attribute], shape: Shape) {
        self.items.push(Item { name: name.to_string(), owner: owner.map(String::from), docs: docs(attributes), shape });
    }

    fn add_constant(
        &mut self,
        owner: Option<&str>,
        name: &syn::Ident,
        attributes: &[Attribute],
        value: &Expr,
        of: Option<&syn::Type>,
    ) {
        if let Some(value) = number(value) {
            self.add(owner, name, attributes, Shape::Constant(value, of.map_or(Type::Named("i32".into()), type_of)));
        }
    }

    fn take(&mut self, item: &syn::Item) {
        match item {
            syn::Item::Const(it) if is_public(&it.vis) => {
                self.add_constant(None, &it.ident, &it.attrs, &it.expr, Some(&it.ty))
            }
            syn::Item::Type(it) if is_public(&it.vis) && it.generics.params.is_empty() => {
                self.add(None, &it.ident, &it.attrs, Shape::Alias(type_of(&it.ty)));
            }
            syn::Item::Struct(it) if is_public(&it.vis) => self.add(None, &it.ident, &it.attrs, structure(it)),
            // The values of `Posted` cross as statuses.
            syn::Item::Enum(it) if is_public(&it.vis) && it.ident != "Posted" => {
                self.add(None, &it.ident, &it.attrs, Shape::Namespace);
                for variant in &it.variants {
                    if let Some((_, value)) = &variant.discriminant {
                        self.add_constant(Some(&it.ident.to_string()), &variant.ident, &variant.attrs, value, None);
                    }
                }
            }
            syn::Item::Fn(it) if is_public(&it.vis) && it.sig.abi.is_some() => {
                self.add(None, &it.sig.ident, &it.attrs, Shape::Function(signature(&it.sig)));
            }
            syn::Item::Impl(it) if it.trait_.is_none() => self.take_members(it),
            syn::Item::Trait(it) => {
                for member in &it.items {
                    if let syn::TraitItem::Fn(method) = member {
                        self.contracts.insert(format!("{}::{}", it.ident, method.sig.ident), docs(&method.attrs));
                    }
                }
            }
            _ => {}
        }
    }

    fn take_members(&mut self, block: &syn::ItemImpl) {
        let syn::Type::Path(owner) = &*block.self_ty else { return };
        let owner = last(&owner.path).ident.to_string();
        for member in &block.items {
            match member {
                syn::ImplItem::Const(it) if is_public(&it.vis) => {
                    self.add_constant(Some(&owner), &it.ident, &it.attrs, &it.expr, Some(&it.ty));
                }
                syn::ImplItem::Fn(it) => {
                    _ = self.contracts.insert(format!("{owner}::{}", it.sig.ident), docs(&it.attrs))
                }
                _ => {}
            }
        }
    }
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn last(path: &syn::Path) -> &syn::PathSegment {
    path.segments.last().expect("a path has a segment")
}

fn docs(attributes: &[Attribute]) -> String {
    let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(syn::MetaNameValue { path, value: Expr::Lit(text), .. }) if path.is_ident("doc") => {
            if let Lit::Str(line) = &text.lit {
                Some(line.value().trim().to_string())
            } else {
                None
            }
        }
        _ => None,
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// The value of a constant, if it is a number or wraps one.
fn number(value: &Expr) -> Option<i128> {
    match value {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(digits), .. }) => digits.base10_parse().ok(),
        Expr::Unary(it) if matches!(it.op, syn::UnOp::Neg(_)) => Some(-number(&it.expr)?),
        Expr::Binary(it) if matches!(it.op, syn::BinOp::Shl(_)) => Some(number(&it.left)? << number(&it.right)?),
        Expr::Call(it) if it.args.len() == 1 => number(&it.args[0]),
        Expr::Path(it) if last(&it.path).ident == "MAX" => {
            let bits: u32 = it.path.segments[0].ident.to_string().strip_prefix('u')?.parse().ok()?;
            Some((1 << bits) - 1)
        }
        _ => None,
    }
}

fn structure(it: &syn::ItemStruct) -> Shape {
    let repr =
        it.attrs.iter().filter(|it| it.path().is_ident("repr")).find_map(|it| it.parse_args::<syn::Ident>().ok());
    let field = |(at, field): (usize, &syn::Field)| Field {
        name: field.ident.as_ref().map_or_else(|| format!("word{at}"), syn::Ident::to_string),
        docs: docs(&field.attrs),
        of: type_of(&field.ty),
    };
    let mut fields = it.fields.iter().enumerate().map(field);
    // Without a C layout, a type that derives nothing is an object, and any other a value that only Rust holds.
    let is_object = it.generics.params.is_empty() && !it.attrs.iter().any(|it| it.path().is_ident("derive"));
    match repr {
        Some(repr) if repr == "C" => Shape::Structure(fields.collect()),
        Some(_) => Shape::Alias(fields.next().expect("a transparent type has a field").of),
        None if is_object => Shape::Opaque,
        None => Shape::Namespace,
    }
}

fn signature(it: &syn::Signature) -> Signature {
    let parameter = |it: &syn::FnArg| match it {
        syn::FnArg::Typed(syn::PatType { pat, ty, .. }) => match &**pat {
            syn::Pat::Ident(name) => (name.ident.to_string(), type_of(ty)),
            _ => panic!("a parameter has no name"),
        },
        syn::FnArg::Receiver(_) => panic!("C has no methods"),
    };
    Signature { parameters: it.inputs.iter().map(parameter).collect(), answer: answer(&it.output) }
}

fn answer(output: &syn::ReturnType) -> Box<Type> {
    Box::new(if let syn::ReturnType::Type(_, of) = output { type_of(of) } else { Type::Named("c_void".into()) })
}

fn type_of(it: &syn::Type) -> Type {
    match it {
        syn::Type::Ptr(it) => Type::Pointer { to: Box::new(type_of(&it.elem)), is_const: it.mutability.is_none() },
        syn::Type::Array(it) => {
            Type::Array(Box::new(type_of(&it.elem)), number(&it.len).expect("an array's length is a number") as usize)
        }
        syn::Type::BareFn(it) => {
            let parameter = |it: &syn::BareFnArg| {
                (it.name.as_ref().expect("a parameter has a name").0.to_string(), type_of(&it.ty))
            };
            Type::Function(Signature {
                parameters: it.inputs.iter().map(parameter).collect(),
                answer: answer(&it.output),
            })
        }
        syn::Type::Path(it) => {
            let syn::PathSegment { ident, arguments } = last(&it.path);
            let syn::PathArguments::AngleBracketed(list) = arguments else { return Type::Named(ident.to_string()) };
            match &list.args[0] {
                syn::GenericArgument::Type(of) if ident == "Option" => type_of(of),
                syn::GenericArgument::Type(of) => Type::Generic(ident.to_string(), Box::new(type_of(of))),
                _ => panic!("C cannot take the parameter of {ident}"),
            }
        }
        _ => panic!("C has no such type"),
    }
}
