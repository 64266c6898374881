//! Macros for the facts of a binary interface. For tests, each table also lists what it claims, as C expressions and their values.

/// Defines constants, in groups of one type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        #[allow(dead_code, reason = "only the test against the headers reads it")]
        pub const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}

/// Defines structures. In one that begins with a mask, a field counts only if its bit is set, and gets an accessor.
macro_rules! structures {
    ($($name:ident = $c_name:literal $(by $mask:ident: $mask_type:ty)? {
        $($field:ident: $type:ty $(= $bit_name:ident @ $bit:literal)?,)*
    })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(pub $mask: $mask_type,)?
                $(pub $field: $type,)*
            }

            #[allow(dead_code, reason = "a field that means nothing here still has its bit checked")]
            impl Masked<$name> {
                $(
                    #[inline(always)]
                    pub fn mask(self) -> $mask_type {
                        self.field(0, true).get().unwrap_or(0)
                    }
                )?
                $($(
                    #[inline(always)]
                    pub fn $field(self) -> Place<$type> {
                        self.field(offset_of!($name, $field), self.mask() & 1 << $bit != 0)
                    }
                )?)*
            }
        )*

        #[cfg(test)]
        #[allow(dead_code, reason = "only the test against the headers reads it")]
        pub const LAYOUTS: &[(&str, i128)] = &[$(
            (concat!("sizeof(", $c_name, ")"), size_of::<$name>() as i128),
            $((concat!("sizeof(((", $c_name, " *)0)->", stringify!($mask), ")"), size_of::<$mask_type>() as i128),)?
            $(
                (concat!("offsetof(", $c_name, ", ", stringify!($field), ")"), offset_of!($name, $field) as i128),
                (concat!("sizeof(((", $c_name, " *)0)->", stringify!($field), ")"), size_of::<$type>() as i128),
                $((stringify!($bit_name), 1 << $bit),)?
            )*
        )*];
    };
}
