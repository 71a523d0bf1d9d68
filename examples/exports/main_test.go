package main

func Example() {
	main()
	// Output:
	// small/march is finished: exports/small/march.csv
	// small/april is dead: there is nothing to export
	// large still has exports waiting
}
