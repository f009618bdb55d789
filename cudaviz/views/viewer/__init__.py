"""What the TypeScript viewer is sent, in a widget, a report or JupyterLab."""
