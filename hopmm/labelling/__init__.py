"""`hopmm label`: from folders of footage to a table of answers. `apis.label` is the entry."""
