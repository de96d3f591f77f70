//! Splits listings into pages, with the query parameters `after` and `limit`.

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Problem, Result};
use crate::handlers::PAGE;

/// The query of a listing that has no filters. A listing with filters repeats these two fields in its own
/// query, because unknown parameters are refused.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Paging {
    /// The `next` value of the previous page. Leave it out for the first page.
    pub(super) after: Option<String>,
    /// The most items that the page may have.
    #[param(minimum = 1, maximum = 1000, default = 1000)]
    pub(super) limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Page<T> {
    pub(super) items: Vec<T>,
    /// The value to pass as `after` for the next page, or null on the last page. Even an empty page may have
    /// a next.
    pub(super) next: Option<String>,
}

impl Paging {
    /// Makes a page of the items that a call returned, cut down to the limit. `beyond` is where that call's
    /// own next page starts, if it has one. `key` gives the `after` value that continues from an item.
    pub(super) fn cut<T>(
        &self,
        mut items: Vec<T>,
        beyond: Option<String>,
        key: fn(&T) -> String,
    ) -> Result<Page<T>> {
        let limit = self.limit.map_or(PAGE, |limit| limit as usize);
        if !(1..=PAGE).contains(&limit) {
            return Err(Problem::new(StatusCode::BAD_REQUEST, format!("`limit` goes from 1 to {PAGE}")));
        }
        let next = if items.len() > limit { Some(key(&items[limit - 1])) } else { beyond };
        items.truncate(limit);
        Ok(Page { items, next })
    }

    /// Makes a page from a call that returns all items at once. They are ordered by name, with shorter names
    /// first, so that node9 precedes node10.
    pub(super) fn by_name<T>(&self, mut all: Vec<T>, name: fn(&T) -> String) -> Result<Page<T>> {
        let rank = |name: String| (name.len(), name);
        let after = self.after.clone().map(rank);
        all.retain(|item| Some(rank(name(item))) > after);
        all.sort_by_cached_key(|item| rank(name(item)));
        self.cut(all, None, name)
    }
}
