"""`file:PATH`: a model that someone has exported already."""
