package poller

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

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

// KindFanOut is the unit that sends the many documents which one changed row is in.
const KindFanOut = UnitKind(state.FanOut)

const maxEmbeds = 64

var embedName = regexp.MustCompile(`^[A-Za-z]\w{0,127}$`)

func (t Table) validateEmbeds() error {
	switch {
	case len(t.Embed) == 0:
		return nil
	case t.Name == AllTables:
		return errors.New("an embed is for one table: give that table an entry of its own")
	case t.OldValues || t.When.Bind != nil:
		return errors.New("a document is a state and not a change, so it has no old values and no `when`: take those out")
	case t.PayloadColumn != "" || t.TopicColumn != "":
		return errors.New("a table that embeds others has no payload column and no topic column: take those out")
	}
	left := maxEmbeds
	return validateEmbeds(t.Embed, []string{catalog.Fold(t.Name)}, &left)
}

// validateEmbeds checks the embeds of the last of some tables, each of which embeds the next.
func validateEmbeds(embeds []Embed, within []string, left *int) error {
	var names []string
	for _, e := range embeds {
		table := cmp.Or(e.Table, e.Name)
		var err error
		switch *left--; {
		case *left < 0:
			return fmt.Errorf("a document may have %d embeds in all", maxEmbeds)
		case !embedName.MatchString(e.Name):
			err = errors.New("its name must be letters, digits and underscores, with a letter first")
		case tableplan.ContainsFold(names, e.Name):
			err = errors.New("two embeds have that name: rename one")
		case !tableName.MatchString(table) || store.IsTable(table):
			err = errors.New("its table must be one of yours, in letters, digits and underscores, after a schema and a dot if it has one")
		case slices.Contains(within, catalog.Fold(table)):
			err = fmt.Errorf("that is a cycle, since table %s would be embedded within itself: take the embed out", table)
		case len(e.IncludeColumns) > 0 && len(e.ExcludeColumns) > 0:
			err = errors.New("list the columns to include or those to exclude, not both")
		case e.Filter.Text != "" && e.Filter.Bind == nil:
			err = errors.New("a Condition's Text only describes it: make one with Where, or set Bind")
		default:
			err = validateEmbeds(e.Embed, append(slices.Clip(within), catalog.Fold(table)), left)
		}
		if err != nil {
			return fmt.Errorf("embed %.130q: %w", e.Name, err)
		}
		names = append(names, e.Name)
	}
	return nil
}

func internalEmbeds(embeds []Embed) (internal []tableplan.Embed) {
	for _, e := range embeds {
		internal = append(internal, tableplan.Embed{
			Name: e.Name, Table: cmp.Or(e.Table, e.Name), On: e.On,
			Include: e.IncludeColumns, Exclude: e.ExcludeColumns, Hash: e.HashColumns,
			Filter: e.Filter.internal(), Embed: internalEmbeds(e.Embed),
		})
	}
	return internal
}

// appendEmbedded adds the embedded tables, at any depth, that are not yet among some tables.
func appendEmbedded(tables []string, embeds []Embed) []string {
	for _, e := range embeds {
		if table := cmp.Or(e.Table, e.Name); !tableplan.ContainsFold(tables, table) {
			tables = append(tables, table)
		}
		tables = appendEmbedded(tables, e.Embed)
	}
	return tables
}

// hashes reports whether the table has columns to hash, at any depth.
func (t Table) hashes() bool {
	return len((&tableplan.Shaping{Hash: t.HashColumns, Embed: internalEmbeds(t.Embed)}).Hashed()) > 0
}
