package config

import "strings"

// SearchServer holds the settings of an OpenSearch or Elasticsearch sink besides its address.
type SearchServer struct {
	Prefix                 string
	User, Password, APIKey string
	CAFile                 string
}

var searchKeys = []key{
	{name: "searchPrefix", help: "`TEXT` before the name of each search index",
		setTable: field(matching(`[a-z0-9][a-z0-9._-]{0,63}`, "use up to 64 lower-case letters, digits and -_."),
			func(t *Table) *string { return &t.Search.Prefix })},
	{name: "searchUser", help: "`USER` to log in to OpenSearch or Elasticsearch as",
		setTable: field(verbatim, func(t *Table) *string { return &t.Search.User })},
	{name: "searchPassword", help: "its `PASSWORD`; better given as a variable",
		setTable: field(verbatim, func(t *Table) *string { return &t.Search.Password })},
	{name: "searchAPIKey", help: "encoded API `KEY` in place of that login; better given as a variable",
		setTable: field(verbatim, func(t *Table) *string { return &t.Search.APIKey })},
	{name: "searchCAFile", help: "PEM `FILE` of a private authority that signs for the search server",
		setTable: field(verbatim, func(t *Table) *string { return &t.Search.CAFile })},
}

// SearchURL returns the HTTP address of a search sink.
func (t Table) SearchURL() string {
	scheme, rest, _ := strings.Cut(t.SinkURL, "://")
	if strings.HasSuffix(scheme, "+http") {
		return "http://" + rest
	}
	return "https://" + rest
}
