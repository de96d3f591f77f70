//! A deserializer that makes up values, and records the layout of everything that it is asked for.
//!
//! The crate `serde-reflection` does the same, but it tells types apart by their bare names and must be given
//! each nested enum by hand. Many of berth's types share a name or are private, so this tracer goes by full
//! Rust paths and finds the enums itself.

use std::any::type_name;
use std::collections::BTreeMap;

use serde::de;
use serde::de::value::Error;
use serde::de::{DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use crate::schema::{Definition, Fields, Schema, Shape};

/// Which variant to make for each enum, by the enum's path. An enum that is not listed gets its first
/// variant.
pub(crate) type Choices = BTreeMap<&'static str, u32>;

#[derive(Default)]
pub(crate) struct Tracer {
    pub(crate) schema: Schema,
    /// Choices that each lead to a variant which has not been made yet.
    pub(crate) untried: Vec<Choices>,
    choices: Choices,
    last_number: u8,
}

impl Tracer {
    /// Makes up one value. Every option is `Some`, and every collection has one item.
    pub(crate) fn sample<T: DeserializeOwned>(&mut self, choices: Choices) -> Result<(T, Shape), Error> {
        self.choices = choices;
        let mut shape = Shape::unit();
        let value = T::deserialize(Value { tracer: self, shape: &mut shape, is_field: false })?;
        Ok((value, shape))
    }

    fn next_number(&mut self) -> u8 {
        self.last_number = self.last_number % 255 + 1;
        self.last_number
    }
}

/// One value to make up, and the place for its shape.
struct Value<'a> {
    tracer: &'a mut Tracer,
    shape: &'a mut Shape,
    /// Whether the value is a struct's field. Each field gets a different number, so that swapped fields
    /// show. Numbers in tuples and collections are zero, since they may be positions or keys that must agree.
    is_field: bool,
}

impl Value<'_> {
    fn primitive(&mut self, name: &str) -> u8 {
        *self.shape = Shape::Name(name.into());
        if self.is_field { self.tracer.next_number() } else { 0 }
    }

    fn collection<T>(
        self,
        kind: &str,
        count: usize,
        visit: impl FnOnce(&mut Items<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut items = Items { tracer: self.tracer, shapes: Vec::new(), count, are_fields: false };
        let value = visit(&mut items)?;
        *self.shape = Shape::Of(kind.into(), items.shapes);
        Ok(value)
    }

    fn structure<T>(
        self,
        names: Vec<String>,
        visit: impl FnOnce(&mut Items<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (value, fields) = fields(self.tracer, names, visit)?;
        self.tracer.schema.types.insert(type_name::<T>().into(), Definition::Struct(fields));
        *self.shape = Shape::Name(type_name::<T>().into());
        Ok(value)
    }
}

fn fields<T>(
    tracer: &mut Tracer,
    names: Vec<String>,
    visit: impl FnOnce(&mut Items<'_>) -> Result<T, Error>,
) -> Result<(T, Fields), Error> {
    let mut items = Items { tracer, shapes: Vec::new(), count: names.len(), are_fields: true };
    let value = visit(&mut items)?;
    Ok((value, names.into_iter().zip(items.shapes).collect()))
}

fn named(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_string()).collect()
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|position| position.to_string()).collect()
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ident,)*) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit($type::from(self.primitive(stringify!($type))) * $type::from(2_u8))
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Value<'_> {
    type Error = Error;

    // The numbers are doubled so that about half of them need more than one byte in bincode's variable-length
    // encoding.
    numbers! {
        deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64,
        deserialize_u128 visit_u128 u128,
        deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64,
        deserialize_f32 visit_f32 f32,
        deserialize_f64 visit_f64 f64,
    }

    serde::forward_to_deserialize_any!(i8 char identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom(format!("`{}` needs a format that describes itself", type_name::<V::Value>())))
    }

    /// A `u8` is always 1, because a byte may be a format version, and 1 is a valid one.
    fn deserialize_u8<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.primitive("u8");
        visitor.visit_u8(1)
    }

    fn deserialize_bool<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.primitive("bool") % 2 == 1)
    }

    fn deserialize_str<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.primitive("string").to_string())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    /// A byte string always has 16 bytes, because it may be a UUID.
    fn deserialize_bytes<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bytes(&[self.primitive("bytes"); 16])
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.collection("option", 1, |items| visitor.visit_some(items.next_value()))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.collection("list", 1, |items| visitor.visit_seq(items))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.collection("map", 2, |items| visitor.visit_map(items))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, Error> {
        self.collection("tuple", count, |items| visitor.visit_seq(items))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        self.structure(numbered(1), |items| visitor.visit_newtype_struct(items.next_value()))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.structure(numbered(count), |items| visitor.visit_seq(items))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.structure(named(names), |items| visitor.visit_seq(items))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Self { tracer, shape, .. } = self;
        let key = type_name::<V::Value>();
        if !tracer.schema.types.contains_key(key) {
            tracer.schema.types.insert(key.into(), Definition::Enum(BTreeMap::new()));
            for index in 1..names.len() as u32 {
                let mut choices = tracer.choices.clone();
                choices.insert(key, index);
                tracer.untried.push(choices);
            }
        }
        let index = tracer.choices.get(key).copied().unwrap_or(0);
        let mut fields = Fields::new();
        let value = visitor.visit_enum(Variant { tracer, index, fields: &mut fields })?;
        if let Some(Definition::Enum(variants)) = tracer.schema.types.get_mut(key) {
            variants.insert(index, (names[index as usize].into(), fields));
        }
        *shape = Shape::Name(key.into());
        Ok(value)
    }
}

/// The values within a struct, a tuple or a collection.
struct Items<'a> {
    tracer: &'a mut Tracer,
    shapes: Vec<Shape>,
    count: usize,
    are_fields: bool,
}

impl Items<'_> {
    fn next_value(&mut self) -> Value<'_> {
        let shape = self.shapes.push_mut(Shape::unit());
        Value { tracer: self.tracer, shape, is_field: self.are_fields }
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        if self.shapes.len() == self.count {
            return Ok(None);
        }
        seed.deserialize(self.next_value()).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.next_value())
    }
}

/// The chosen variant of an enum, and the place for its fields.
struct Variant<'a> {
    tracer: &'a mut Tracer,
    index: u32,
    fields: &'a mut Fields,
}

impl Variant<'_> {
    fn with_fields<T>(
        self,
        names: Vec<String>,
        visit: impl FnOnce(&mut Items<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (value, found) = fields(self.tracer, names, visit)?;
        *self.fields = found;
        Ok(value)
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(self.index.into_deserializer())?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        self.with_fields(numbered(1), |items| seed.deserialize(items.next_value()))
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, Error> {
        self.with_fields(numbered(count), |items| visitor.visit_seq(items))
    }

    fn struct_variant<V: Visitor<'de>>(self, names: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.with_fields(named(names), |items| visitor.visit_seq(items))
    }
}
