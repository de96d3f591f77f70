//! The calls that list queues, settings, each user's usage and reservations.

use serde::{Deserialize, Serialize};

use super::view;
use crate::Role::{Admin, User};
use crate::call;

/// Asks for every queue, with its limits and its current use.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListQueues;

call!(ListQueues, "queues" -> Vec<view::Queue>, by Admin | User(_));

/// Asks for the scheduler's settings, as keys and values such as `queue.policy` and `easy`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowSettings;

call!(ShowSettings, "settings" -> Vec<(String, String)>, by Admin | User(_));

/// Asks for each user's past and current use of each queue.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListUsage;

call!(ListUsage, "accounts" -> Vec<view::UserUsage>, by Admin | User(_));

/// Asks for every advance reservation.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListReservations;

call!(ListReservations, "reservations" -> Vec<view::Reservation>, by Admin | User(_));
