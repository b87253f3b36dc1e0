"""The copula latent Markov network of Xiang and Neville (WSDM 2013)."""
