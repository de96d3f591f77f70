//! Operating the group of servers, and recovering from damaged or lost storage.
