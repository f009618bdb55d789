"""What people look at: the notebook widget, the report and plotly figures."""
