package config

import (
	"bytes"
	"fmt"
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
	case !t.Hashes():
		return nil, nil
	case t.HashKey != "":
		return []byte(t.HashKey), nil
	case t.HashKeyFile == "":
		return nil, &Error{[]string{fmt.Sprintf("table %s has hashColumns and no key: set SPEZ_HASH_KEY or hashKeyFile, as to the output of `openssl rand -hex 32`", t.Name)}}
	}
	text, err := ReadFile("hashKeyFile", t.HashKeyFile)
	if text = bytes.TrimSpace(text); err == nil && len(text) == 0 {
		err = &Error{[]string{fmt.Sprintf("hashKeyFile %.200q gives no key: it is empty", t.HashKeyFile)}}
	}
	return text, err
}
