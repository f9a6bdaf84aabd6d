"""Tables and plots of data frames and numbers."""
