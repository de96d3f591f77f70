//! Listings, a page at a time.

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Problem, Result};
use crate::handlers::PAGE;

/// For a listing that has no filters.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Paging {
    /// The `next` of the page before.
    pub(super) after: Option<String>,
    /// The most items that the page may have.
    #[param(minimum = 1, maximum = 1000, default = 1000)]
    pub(super) limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Page<T> {
    pub(super) items: Vec<T>,
    /// The `after` of the next page, or null on the last. Even an empty page may have one.
    pub(super) next: Option<String>,
}

impl Paging {
    /// Cuts what a call returned down to the limit. `beyond` is where that call's own next page starts.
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

    /// For a call that returns everything. Shorter names come first, so that node9 precedes node10.
    pub(super) fn by_name<T>(&self, mut all: Vec<T>, name: fn(&T) -> String) -> Result<Page<T>> {
        let rank = |name: String| (name.len(), name);
        let after = self.after.clone().map(rank);
        all.retain(|item| Some(rank(name(item))) > after);
        all.sort_by_cached_key(|item| rank(name(item)));
        self.cut(all, None, name)
    }
}
