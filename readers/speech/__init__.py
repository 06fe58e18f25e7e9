"""Speech features and frame labels, in the formats of HTK and Kaldi."""
