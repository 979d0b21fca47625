"""Running operators on cases, to check and to time them."""
