package poller

// Embed puts the rows of another table into a table's events, which are then whole documents. Each is a state
// that really existed, at its commit time, and is sent anew whenever a row in it changes. One document's events
// can overtake each other, and the latest commit time wins. It needs [Config.ChangeStream].
type Embed struct {
	// Name is the field that holds them: a record or null if the join finds one row at most, and
	// otherwise an array in key order. It is required.
	Name string
	// Table is the embedded table. The default is Name.
	Table string
	// On maps columns of the outer table to those of this one that must equal them. It is needed
	// unless the two are joined in just one way, by interleaving or a foreign key.
	On map[string]string
	// IncludeColumns, ExcludeColumns and HashColumns are as for a [Table], under whose HashKey they
	// are hashed. Key columns are sent unless they are excluded.
	IncludeColumns, ExcludeColumns, HashColumns []string
	// Filter picks the rows to embed.
	Filter Condition
	// Embed goes one level deeper.
	Embed []Embed
}
