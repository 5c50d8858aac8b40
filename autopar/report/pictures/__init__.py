"""Plans as HTML. Nothing here is imported until a picture is asked for."""
