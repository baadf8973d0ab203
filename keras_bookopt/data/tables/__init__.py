"""Files of named columns: cells -> typed columns -> a model's inputs. Importing it loads Arrow."""
