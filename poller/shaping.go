package poller

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	minHashKeyBytes = 16
	// Pub/Sub takes 100 attributes, and the names of these must fit into one of 1,024 bytes.
	maxAttributeColumns = 64
	maxAttributeNames   = 900
)

func (t Table) validateShaping() error {
	copied := append([]string{t.PayloadColumn}, t.AttributeColumns...)
	switch has := tableplan.ContainsFold; {
	case t.Filter.Text != "" && t.Filter.Bind == nil, t.When.Text != "" && t.When.Bind == nil:
		return errors.New("a Condition's Text only describes it: make one with Where or When, or set Bind")
	case len(t.HashKey) > 0 && len(t.HashKey) < minHashKeyBytes:
		return fmt.Errorf("the hash key must have at least %d bytes", minHashKeyBytes)
	case t.Format == event.Raw && t.PayloadColumn == "":
		return errors.New("the raw format needs a payload column")
	case t.PayloadColumn != "" && t.OldValues:
		return errors.New("a payload column leaves no place for old values: keep one")
	case has(t.HashColumns, t.PayloadColumn) || has(t.HashColumns, t.TopicColumn):
		return errors.New("a payload column or a topic column cannot be hashed")
	case slices.ContainsFunc(copied, func(name string) bool { return has(t.ExcludeColumns, name) }):
		return errors.New("an excluded column cannot be the payload or an attribute, where it would be sent after all")
	case slices.ContainsFunc(t.OrderingColumns, func(name string) bool { return has(t.ExcludeColumns, name) && !has(t.HashColumns, name) }):
		return errors.New("an excluded ordering column could be guessed from its group: hash it too")
	case len(t.OrderingColumns) > 0 && t.Unordered:
		return errors.New("ordering columns need ordering lanes")
	case (t.TopicColumn == "") != (len(t.Topics) == 0):
		return errors.New("a topic column and its list of topics go together: set both")
	case len(t.AttributeColumns) > maxAttributeColumns || len(strings.Join(t.AttributeColumns, ",")) > maxAttributeNames:
		return fmt.Errorf("there may be %d attribute columns, with %d bytes of names in all", maxAttributeColumns, maxAttributeNames)
	}
	for _, name := range t.AttributeColumns {
		if lower := strings.ToLower(name); name == "" || name == event.AttrTable || strings.HasPrefix(lower, "spez_") || strings.HasPrefix(lower, "goog") {
			return fmt.Errorf("attribute name %q is reserved, like %s and all that begin with spez_ or goog", name, event.AttrTable)
		}
	}
	for topic, sink := range t.Topics {
		tx, transactional := sink.(TxSink)
		if first, ok := t.Sink.(TxSink); topic == "" || (sink == nil) != (t.Sink == nil) || ok != transactional || ok && tx.Database() != first.Database() {
			return errors.New("each of the topics needs a name and a sink, and all or none must be queues of one database")
		}
	}
	return t.validateEmbeds()
}

// sinks returns every sink of the table.
func (t Table) sinks() (sinks []Sink) {
	if len(t.Topics) == 0 {
		return []Sink{t.Sink}
	}
	for _, topic := range slices.Sorted(maps.Keys(t.Topics)) {
		sinks = append(sinks, t.Topics[topic])
	}
	return sinks
}

// destination names what the table is tied to.
func (t Table) destination() string { return t.anyTopic(Describe(t.Sink, t.Name).Name) }

// anyTopic leaves the topic out of a destination's name where rows name their topics, since the list of those may grow.
func (t Table) anyTopic(name string) string {
	if t.TopicColumn == "" || name == "" {
		return name
	}
	return name[:strings.LastIndexByte(name, '/')+1] + "{" + strings.ToLower(t.TopicColumn) + "}"
}

func (t Table) shaping() tableplan.Shaping {
	s := tableplan.Shaping{
		Filter: t.Filter.internal(), When: t.When.internal(), Hash: t.HashColumns, Embed: internalEmbeds(t.Embed),
		Attributes: t.AttributeColumns, Payload: t.PayloadColumn, Topic: t.TopicColumn, Routes: map[string]*delivery.Target{},
	}
	if len(t.OrderingColumns) > 0 {
		s.Ordering = t.OrderingColumns
	}
	if t.hashes() {
		s.HashKey = tableplan.NewHashKey(t.HashKey)
	}
	for topic, sink := range t.Topics {
		t.Sink = sink
		s.Routes[topic] = t.target()
	}
	return s
}

func (t Table) requireHashKey() error {
	if t.hashes() && len(t.HashKey) == 0 {
		return fmt.Errorf("poller: table %q has columns to hash: set Table.HashKey", t.Name)
	}
	return nil
}
