package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Routes returns the table as it is for each of its topics, by the name that a row
// gives. A table whose rows name none has one route, under the empty name.
func (t Table) Routes() map[string]Table {
	if t.TopicColumn == "" {
		return map[string]Table{"": t}
	}
	routes := map[string]Table{}
	for _, name := range t.Topics {
		t.Topic, t.Queue = name, name
		routes[name] = t
	}
	return routes
}

// ReadHashKey returns the key for the table's hashColumns, or nil if it has none. Space around the key is no part of it.
func (t Table) ReadHashKey() ([]byte, error) {
	switch {
	case len(t.HashColumns) == 0:
		return nil, nil
	case t.HashKey != "":
		return []byte(t.HashKey), nil
	case t.HashKeyFile == "":
		return nil, &Error{[]string{fmt.Sprintf("table %s has hashColumns and no key: set SPEZ_HASH_KEY or hashKeyFile, as to the output of `openssl rand -hex 32`", t.Name)}}
	}
	content, err := os.ReadFile(t.HashKeyFile)
	text, _, _ := transform.String(unicode.BOMOverride(transform.Nop), string(content)) // neither decoder fails
	if text = strings.TrimSpace(text); err != nil || text == "" {
		return nil, &Error{[]string{fmt.Sprintf("hashKeyFile %s gives no key: %v", t.HashKeyFile, cmp.Or(err, errors.New("it is empty")))}}
	}
	return []byte(text), nil
}

func (t Table) shapingConflicts() (problems []string) {
	if t.HashKey != "" && t.HashKeyFile != "" {
		problems = append(problems, fmt.Sprintf("table %s has both hashKey and hashKeyFile: keep one", t.Name))
	}
	if (t.TopicColumn == "") != (len(t.Topics) == 0) {
		problems = append(problems, fmt.Sprintf("table %s needs both topicColumn and topics, or neither", t.Name))
	}
	return problems
}
