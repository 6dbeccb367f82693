"""Tables and plots of what distillation gained."""
