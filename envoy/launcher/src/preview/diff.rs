//! Compares two versions of a span, a resource or a scope, value by value.

use std::collections::{BTreeMap, VecDeque};

use wholetrace::otlp::attribute::{AnyValue, Attribute};
use wholetrace::otlp::schema::{self, FieldKind, MessageSpec};
use wholetrace::otlp::wire::{self, Field};

/// An attribute, or a scalar field.
pub struct Leaf<'a> {
    /// In OTLP/JSON's names, such as `events[0].attributes["exception.message"]`.
    pub path: String,
    kind: FieldKind,
    field: Field<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Changed,
    Added,
    Removed,
}

impl Leaf<'_> {
    /// A string is in quotes, with nothing escaped.
    pub fn format_value(&self) -> String {
        let bytes = self.field.as_bytes();
        match self.kind {
            FieldKind::Text => quote_text(bytes),
            FieldKind::Id(_) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
            FieldKind::Bytes => format!("({} bytes)", bytes.len()),
            FieldKind::Message(_) => format_attribute_value(Attribute::parse(bytes).value),
            FieldKind::Enum(_, names)
                if let Some(name) = names.get(self.field.as_integer() as usize) =>
            {
                name.to_string()
            }
            _ => self.field.as_integer().to_string(),
        }
    }

    fn has_value_of(&self, other: &Self) -> bool {
        match self.kind {
            FieldKind::Message(_) => {
                Attribute::parse(self.field.as_bytes()).value.0
                    == Attribute::parse(other.field.as_bytes()).value.0
            }
            _ => self.field.value == other.field.value,
        }
    }
}

fn quote_text(text: &[u8]) -> String {
    format!("\"{}\"", String::from_utf8_lossy(text))
}

fn format_attribute_value(value: AnyValue<'_>) -> String {
    if let Some(text) = value.as_text() {
        return quote_text(text);
    }
    let mut json = Vec::new();
    value.write_text(&mut json);
    String::from_utf8_lossy(&json).into_owned()
}

/// The leaves of `after` that differ from those of `before`, and then the leaves that only `before`
/// has.
pub fn diff_messages<'a>(
    message: &MessageSpec,
    before: &'a [u8],
    after: &'a [u8],
) -> Vec<(Operation, Leaf<'a>)> {
    if before == after {
        return Vec::new();
    }
    // A producer may repeat an attribute's key.
    let mut unmatched: BTreeMap<_, VecDeque<_>> = BTreeMap::new();
    for leaf in list_leaves(message, before) {
        unmatched
            .entry(leaf.path.clone())
            .or_default()
            .push_back(leaf);
    }
    let mut differences = Vec::new();
    for leaf in list_leaves(message, after) {
        match unmatched.get_mut(&leaf.path).and_then(VecDeque::pop_front) {
            Some(old_leaf) if old_leaf.has_value_of(&leaf) => {}
            Some(_) => differences.push((Operation::Changed, leaf)),
            None => differences.push((Operation::Added, leaf)),
        }
    }
    differences.extend(
        unmatched
            .into_values()
            .flatten()
            .map(|leaf| (Operation::Removed, leaf)),
    );
    differences
}

fn list_leaves<'a>(message: &MessageSpec, bytes: &'a [u8]) -> Vec<Leaf<'a>> {
    let mut leaves = Vec::new();
    collect_leaves(message, bytes, "", &mut leaves);
    leaves
}

fn collect_leaves<'a>(
    message: &MessageSpec,
    bytes: &'a [u8],
    prefix: &str,
    leaves: &mut Vec<Leaf<'a>>,
) {
    let mut item_counts = BTreeMap::new();
    for field in wire::iter_fields(bytes) {
        let Some(spec) = message.get_field(field.number) else {
            leaves.push(Leaf {
                path: format!("{prefix}(field {})", field.number),
                kind: FieldKind::Bytes,
                field,
            });
            continue;
        };
        let mut path = [prefix, spec.name].concat();
        let is_attribute =
            matches!(spec.kind, FieldKind::Message(inner) if inner.is_same(&schema::KEY_VALUE));
        if is_attribute {
            path.extend([
                "[\"",
                &String::from_utf8_lossy(Attribute::parse(field.as_bytes()).key),
                "\"]",
            ]);
        } else if spec.repeated {
            let item_count = item_counts.entry(field.number).or_insert(0);
            path += &format!("[{item_count}]");
            *item_count += 1;
        }
        match spec.kind {
            FieldKind::Message(inner) if !is_attribute => {
                collect_leaves(inner, field.as_bytes(), &(path + "."), leaves)
            }
            kind => leaves.push(Leaf { path, kind, field }),
        }
    }
}
