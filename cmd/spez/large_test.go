package main

// tooLargeInJSON has a row rejected, since the json format takes six bytes for each of these.
var tooLargeInJSON = make([]byte, 2<<20)
