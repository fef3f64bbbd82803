"""The steps of the GPU bundle, a module for each section, and what runs them."""
