//! Python's types that minijinja lacks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::invalid;

/// Unlike a list, it prints in round brackets, and gives `%` several arguments.
#[derive(Debug)]
pub struct Tuple(pub Vec<Value>);

pub fn tuple(items: impl IntoIterator<Item = Value>) -> Value {
    Value::from_object(Tuple(items.into_iter().collect()))
}

impl Object for Tuple {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.0.get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.len())
    }
}

/// The keys and values of a mapping.
pub fn pairs(mapping: &Value) -> Result<impl Iterator<Item = (Value, Value)> + use<>, Error> {
    let pairs = mapping.as_object().filter(|object| object.repr() == ObjectRepr::Map);
    let pairs = pairs.and_then(|object| object.try_iter_pairs());
    pairs.ok_or_else(|| invalid(format!("expected a mapping, not {}", mapping.kind())))
}

/// A method that is named but not called. Templates get one by mistake, as from `schema.items`.
#[derive(Debug)]
pub struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// A list with `append` and `pop`.
#[derive(Debug, Default)]
pub struct MutableList(Mutex<VecDeque<Value>>);

impl MutableList {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for MutableList {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.items().get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }

    fn call_method(self: &Arc<Self>, _: &State, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        match method {
            "append" => {
                let (item,): (Value,) = from_args(arguments)?;
                // A list that held itself would never be freed.
                if item.as_object().is_some() {
                    return Err(invalid("only strings and numbers can be appended"));
                }
                self.items().push_back(item);
                Ok(Value::from(()))
            }
            "pop" => {
                let (index,): (Option<isize>,) = from_args(arguments)?;
                let (mut items, index) = (self.items(), index.unwrap_or(-1));
                let index = usize::try_from(index).ok().or(items.len().checked_add_signed(index));
                index.and_then(|index| items.remove(index)).ok_or_else(|| invalid("pop index out of range"))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
