data_path = models_path = None  # Set for each start.
