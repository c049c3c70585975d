//! Learns a type's shape from its `Deserialize` implementation, so that we keep no schema of our
//! own. A deserializer offers each struct every field that it names, and notes what it asks for.

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Expected, IntoDeserializer, Visitor};

use super::Shape;

pub(super) fn shape<T: DeserializeOwned>() -> Shape {
    let mut shape = Shape::Any;
    T::deserialize(Probe(&mut shape)).expect("the API's types accept the probe's values");
    shape
}

/// Answers with a blank value, and writes down which sort was wanted.
struct Probe<'a>(&'a mut Shape);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut fields: Vec<_> = fields.iter().map(|field| (*field, Shape::String)).collect();
        // A whole object accepts only its own apiVersion and kind, so those are not offered.
        let offered = fields
            .iter_mut()
            .filter(|(field, _)| !matches!(*field, "apiVersion" | "kind"))
            .map(|(field, shape)| (*field, Probe(shape)));
        let value = visitor.visit_map(MapDeserializer::new(offered));
        *self.0 = Shape::Struct(name, fields);
        value
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut item = Shape::Any;
        let value = visitor.visit_seq(SeqDeserializer::new([Probe(&mut item)].into_iter()));
        *self.0 = Shape::List(Box::new(item));
        value
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut entry = Shape::Any;
        let value = visitor.visit_map(MapDeserializer::new([("", Probe(&mut entry))].into_iter()));
        *self.0 = Shape::Map(Box::new(entry));
        value
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = match name {
            "Quantity" => Shape::Quantity,
            "Time" => Shape::Time,
            _ => Shape::Any,
        };
        // Of the three, only a Time minds what the text is.
        visitor.visit_newtype_struct("1970-01-01T00:00:00Z".into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let is_base64 = (&visitor as &dyn Expected).to_string().contains("base64");
        *self.0 = if is_base64 { Shape::Base64 } else { Shape::String };
        visitor.visit_str("")
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_string(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = Shape::Bool;
        visitor.visit_bool(false)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = Shape::Int32;
        visitor.visit_i32(0)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = Shape::Int64;
        visitor.visit_i64(0)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = Shape::IntOrString;
        visitor.visit_i32(0)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct enum
        identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
