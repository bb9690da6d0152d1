"""How table rows become the vectors of users and items."""
