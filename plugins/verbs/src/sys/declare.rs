//! Declares C structures, constants and functions, and remembers enough for a test to hold them to their headers.

/// Something that a C header must agree with.
#[derive(Clone, Copy, Debug)]
pub enum Fact {
    /// A constant's name and value.
    Constant(&'static str, i64),
    /// A structure's name and size, and the names of its fields.
    Size(&'static str, usize, &'static [&'static str]),
    /// A structure's name, and a field's name, offset and size.
    Field(&'static str, &'static str, usize, usize),
}

/// C source that compiles, after the right `#include`, only if all the facts hold.
pub fn assertions(facts: &[Fact]) -> String {
    let claims = facts.iter().filter_map(|fact| match *fact {
        Fact::Constant(name, value) => Some(format!("(long long) {name} == {value}LL")),
        Fact::Size(_, _, [.., "_rest"]) => None,
        Fact::Size(name, size, _) => Some(format!("sizeof(struct {name}) == {size}")),
        Fact::Field(_, field, ..) if field.starts_with('_') => None,
        Fact::Field(name, field, offset, size) => Some(format!(
            "offsetof(struct {name}, {field}) == {offset} && sizeof(((struct {name} *) 0)->{field}) == {size}"
        )),
    });
    claims.map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect()
}

/// Declares `#[repr(C)]` structures whose default is all zeros, and lists their layouts in `FACTS`.
///
/// A field whose name starts with `_` is filler, and is not checked. A last field `_rest: ()` says that the C
/// structure goes on, so that only the library may make one.
#[macro_export]
macro_rules! c_structures {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> $name {
                    // SAFETY: C structures hold integers, pointers and optional functions, for which zeros are valid.
                    unsafe { ::std::mem::zeroed() }
                }
            }
        )*

        pub(crate) const FACTS: &[$crate::sys::Fact] = &[$(
            $crate::sys::Fact::Size(stringify!($name), size_of::<$name>(), &[$(stringify!($field)),*]),
            $($crate::sys::Fact::Field(
                stringify!($name), stringify!($field), ::std::mem::offset_of!($name, $field), size_of::<$type>(),
            ),)*
        )*];
    };
}

/// Declares constants in groups of one type, as in `u32 { A = 1, B = 2 }`, and lists their values in `FACTS`.
#[macro_export]
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        pub(crate) const FACTS: &[$crate::sys::Fact] =
            &[$($($crate::sys::Fact::Constant(stringify!($name), $name as i64),)*)*];
    };
}

/// Declares a table of a library's functions, with a `get` that opens the library once and never closes it.
///
/// Functions after `optional` are those that older versions lack.
#[macro_export]
macro_rules! c_library {
    (
        $table:ident = $file:literal { $(fn $name:ident($($argument:ty),*) $(-> $answer:ty)?;)* }
        optional { $(fn $newer:ident($($newer_argument:ty),*) $(-> $newer_answer:ty)?;)* }
    ) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $answer)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) $(-> $newer_answer)?>,)*
        }

        impl $table {
            /// The library's functions, or why it cannot be used.
            pub fn get() -> ::std::result::Result<&'static $table, &'static str> {
                static TABLE: ::std::sync::OnceLock<::std::result::Result<$table, String>> =
                    ::std::sync::OnceLock::new();
                let file: &str = $file;
                // SAFETY: the library is the system's own, each symbol has the type that its header declares, and
                // the library stays open for ever.
                let open = || unsafe {
                    let library = ::std::mem::ManuallyDrop::new(::libloading::Library::new(file)?);
                    Ok::<_, ::libloading::Error>($table {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|symbol| *symbol),)*
                    })
                };
                TABLE.get_or_init(|| open().map_err(|cause| cause.to_string())).as_ref().map_err(String::as_str)
            }
        }
    };
}
