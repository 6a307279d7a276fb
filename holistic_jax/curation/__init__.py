"""Sort images into class directories, and audit the labels of a data set."""
