package searchsink

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
)

// field is the mapping of a column. An embed's has properties, and no type.
type field struct {
	Type string `json:"type,omitempty"`
	// IgnoreMalformed keeps a document whose value cannot be searched for, as with NaN. Its source has that value.
	IgnoreMalformed bool             `json:"ignore_malformed,omitempty"`
	IgnoreAbove     int              `json:"ignore_above,omitempty"`
	Fields          map[string]field `json:"fields,omitempty"`
	Properties      map[string]field `json:"properties,omitempty"`
}

// text is the servers' own default for a string: words to search, and the whole to sort and count by.
var text = field{Type: "text", Fields: map[string]field{"keyword": {Type: "keyword", IgnoreAbove: 256}}}

var fieldTypes = map[string]field{
	"BOOL":      {Type: "boolean"},
	"INT64":     {Type: "long"},
	"ENUM":      {Type: "long"},
	"FLOAT32":   {Type: "float", IgnoreMalformed: true},
	"FLOAT64":   {Type: "double", IgnoreMalformed: true},
	"NUMERIC":   {Type: "double", IgnoreMalformed: true},
	"DATE":      {Type: "date", IgnoreMalformed: true},
	"TIMESTAMP": {Type: "date", IgnoreMalformed: true},
	"BYTES":     {Type: "binary"},
	"PROTO":     {Type: "binary"},
	"UUID":      {Type: "keyword"},
	avro.Hashed: {Type: "keyword"},
}

func propertiesOf(columns []avro.Column) map[string]field {
	properties := map[string]field{}
	for _, c := range columns {
		base, _ := c.Base() // any field takes an array
		f, known := fieldTypes[base]
		if embedded := c.Fields(); embedded != nil {
			f = field{Properties: propertiesOf(embedded)}
		} else if !known {
			f = text
		}
		properties[c.Name] = f
	}
	return properties
}

// mapping is that of an index.
type mapping struct {
	Meta struct {
		// Spez is set in a mapping that the sink made, and so extends. It never changes another.
		Spez bool `json:"spez"`
	} `json:"_meta"`
	Properties json.RawMessage `json:"properties"`
}

// Definition returns the settings and the mapping with which the sink creates a table's index, as JSON.
func Definition(schema *avro.Schema) []byte {
	// A table may have 1,024 columns, a string takes two fields, and embeds add their own.
	// The server is to remember a delete for longer than any request can be under way.
	const form = `{"settings":{"index.mapping.total_fields.limit":10000,"index.gc_deletes":"5m"},` +
		`"mappings":{"_meta":{"spez":true},"properties":%s}}`
	return fmt.Appendf(nil, form, encode(propertiesOf(schema.Columns())))
}

// Create creates a table's index, unless there is one or an alias of its name.
// It refuses one that has documents which no feed has written.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	if err := s.createOwnIndexes(ctx); err != nil {
		return err
	}
	if err := s.createIndex(ctx, s.Index(schema.Table()), Definition(schema)); err != nil {
		return err
	}
	if err := s.checkAdoptable(ctx, schema.Table()); err != nil {
		return err
	}
	return s.extendMapping(ctx, schema)
}

func (s *Sink) createOwnIndexes(ctx context.Context) error {
	const form = `{"settings":{"index.hidden":true,"index.auto_expand_replicas":"0-1"},` +
		`"mappings":{"dynamic":false,"properties":{%s}}}`
	if err := s.createIndex(ctx, s.recordIndex(), fmt.Appendf(nil, form, "")); err != nil {
		return err
	}
	return s.createIndex(ctx, s.tombstoneIndex(),
		fmt.Appendf(nil, form, `"index":{"type":"keyword"},"at":{"type":"long"}`))
}

func (s *Sink) createIndex(ctx context.Context, index string, definition []byte) error {
	// Whoever may not create indexes is refused even for one that exists.
	if _, err := s.identityOf(ctx, index); !missingIndex(err) {
		return err
	}
	if err := s.call(ctx, http.MethodPut, index, definition, nil); !hasKind(err, "resource_already_exists_exception") {
		return err
	}
	return nil
}

// only returns what an answer says of the one index that a name stands for.
func only[T any](name string, indexes map[string]T) (found T, err error) {
	for _, found = range indexes {
		if len(indexes) == 1 {
			return found, nil
		}
	}
	return found, failure.Refuse("%s stands for %d indexes, and a copy needs one: mend the alias, or check the URL",
		name, len(indexes))
}

// identityOf returns what changes when an index is made anew, restored, or put behind its alias in another's place.
func (s *Sink) identityOf(ctx context.Context, index string) (string, error) {
	var reply map[string]struct{ Settings map[string]string }
	path := index + "/_settings/index.uuid,index.history.uuid?flat_settings=true"
	if err := s.call(ctx, http.MethodGet, path, nil, &reply); err != nil {
		return "", err
	}
	found, err := only(index, reply)
	return found.Settings["index.uuid"] + found.Settings["index.history.uuid"], err
}

func (s *Sink) mappingOf(ctx context.Context, index string) (mapping, error) {
	var reply map[string]struct{ Mappings mapping }
	if err := s.call(ctx, http.MethodGet, index+"/_mapping", nil, &reply); err != nil {
		return mapping{}, err
	}
	found, err := only(index, reply)
	return found.Mappings, err
}

// extendMapping gives an index of the sink's own the fields that it lacks, before the server would guess them.
func (s *Sink) extendMapping(ctx context.Context, schema *avro.Schema) error {
	index := s.Index(schema.Table())
	found, err := s.mappingOf(ctx, index)
	if err != nil {
		return err
	}
	more, err := found.lacks(index, schema)
	if err == nil && len(more) > 0 {
		err = s.call(ctx, http.MethodPut, index+"/_mapping", encode(field{Properties: more}), nil)
	}
	if err == nil {
		s.mapped.Store(schema.Name(), true)
	}
	return err
}

// lacks returns the fields to add for a schema. It fails if a field is there with a type that will not do.
func (m mapping) lacks(index string, schema *avro.Schema) (map[string]field, error) {
	var have map[string]field
	if !m.Meta.Spez {
		return have, nil
	}
	_ = json.Unmarshal(m.Properties, &have) // what a person has added in another form is skipped
	more, misfit := difference(have, propertiesOf(schema.Columns()))
	if misfit != "" {
		return nil, failure.Refuse("index %s has field %s, and a mapping cannot change: "+
			"delete the index, and the feed fills a new one", index, misfit)
	}
	return more, nil
}

func difference(have, want map[string]field) (more map[string]field, misfit string) {
	more = map[string]field{}
	for name, wanted := range want {
		found, exists := have[name]
		switch {
		case !exists:
			more[name] = wanted
		case found.Properties != nil && wanted.Properties != nil:
			inner, misfit := difference(found.Properties, wanted.Properties)
			if misfit != "" {
				return nil, name + "." + misfit
			} else if len(inner) > 0 {
				more[name] = field{Type: found.Type, Properties: inner}
			}
		case found.Type == wanted.Type, found.Type == "text" && wanted.Type == "keyword":
		default:
			return nil, fmt.Sprintf("%s as %s where its column now needs %s", name, cmp.Or(found.Type, "object"),
				cmp.Or(wanted.Type, "object"))
		}
	}
	return more, ""
}
