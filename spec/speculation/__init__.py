"""Token trees, the drafter protocol, and the controller that sizes the trees."""
