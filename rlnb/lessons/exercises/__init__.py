"""A module for each lesson. The tests find every `lab.Exercise` in them."""
