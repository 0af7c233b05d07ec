"""One view model of an explanation, drawn as a picture, as HTML, in a terminal, in a widget and in a report."""
