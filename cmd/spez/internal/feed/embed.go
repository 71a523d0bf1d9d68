package feed

import (
	"fmt"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/expression"
	"github.com/spez/spez/poller"
)

// embedsOf returns the embeds of a table, or of an embed that is given by its path, as in Orders.items.
func embedsOf(outer string, given []config.Embed) (embeds []poller.Embed, err error) {
	for _, e := range given {
		path := outer + "." + e.Name
		made := poller.Embed{
			Name: e.Name, Table: e.Table, On: e.On,
			IncludeColumns: e.IncludeColumns, ExcludeColumns: e.ExcludeColumns, HashColumns: e.HashColumns,
		}
		if made.Filter, err = expression.Filter(e.Filter); err != nil {
			return nil, &config.Error{Problems: []string{fmt.Sprintf("the filter of embed %s is wrong %v", path, err)}}
		}
		if made.Embed, err = embedsOf(path, e.Embed); err != nil {
			return nil, err
		}
		embeds = append(embeds, made)
	}
	return embeds, nil
}
