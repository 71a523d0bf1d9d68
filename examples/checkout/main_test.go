package main

func Example() {
	main()
	// Output:
	// order-3 was refused: sold out
	// order-1 is shipped
	// order-2 is shipped
}
