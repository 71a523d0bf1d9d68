package tableplan

import (
	"fmt"
	"strings"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

// shardIndex picks the index to scan by, if any.
func shardIndex(t *Table, info *catalog.Table, timestamp string) (*catalog.Index, error) {
	if t.ShardIndex == NoShards || t.ShardIndex == "" && t.InCommitOrder && t.Ordering == nil {
		return nil, nil
	}
	for i, index := range info.Indexes {
		// A filtered index would hide rows.
		if len(index.Key) != 2 || index.Key[1].Column != timestamp || index.Filtered {
			continue
		}
		c, _ := info.Column(index.Key[0].Column)
		named := strings.EqualFold(index.Name, t.ShardIndex) || strings.HasSuffix(catalog.Fold(index.Name), "."+catalog.Fold(t.ShardIndex))
		likely := t.ShardIndex == "" && (c.Expression != "" || strings.Contains(strings.ToLower(c.Name), "shard"))
		if named && t.Ordering != nil && !t.keepsOrder(info, c) {
			return nil, t.misfit("shardIndex", "its column %s does not follow from orderingColumns, so shards would break their order: generate it from those alone", c.Name)
		}
		if Family(c.Type) == "int64" && (named || likely && (t.Ordering == nil || t.keepsOrder(info, c))) {
			return &info.Indexes[i], nil
		}
	}
	if t.ShardIndex == "" || t.Plan() != nil {
		return nil, nil // an index that is dropped later only costs speed
	}
	return nil, problem.New("name a ready index on (an INT64 column, "+timestamp+") that is not filtered, or unset the shard index",
		"table %s cannot be scanned by index %s", t.Name, t.ShardIndex)
}

// ShardDDL returns statements that give a table a shard column and its index.
// The shard is a hash of the ordering columns or the key: a commit timestamp cannot feed a generated
// column, and a row must never change shards.
func (p *Plan) ShardDDL() []string {
	d, columns := p.Dialect, p.Table.Ordering
	if columns == nil {
		columns = p.KeyColumns()
	}
	hash := "ABS(MOD(COALESCE(" + d.Pick("FARM_FINGERPRINT", "spanner.farm_fingerprint") + "(%s), 0), 16))"
	var hashes []string
	for _, name := range columns {
		c, _ := p.Info.Column(name)
		switch name := d.Quote(c.Name); Family(c.Type) {
		case "string", "bytes":
			hashes = append(hashes, fmt.Sprintf(hash, name))
		case "int64", "uuid":
			hashes = append(hashes, fmt.Sprintf(hash, "CAST("+name+" AS "+d.Pick("STRING", "text")+")"))
		}
	}
	if len(hashes) == 0 {
		return nil
	}
	table, column := d.Quote(p.Info.Name), d.Pick("SpezShard", "spez_shard")
	return []string{
		fmt.Sprintf("ALTER TABLE %s ADD COLUMN %s %s (MOD(%s, 16)) STORED", table, column, d.Pick("INT64 AS", "bigint GENERATED ALWAYS AS"), strings.Join(hashes, " + ")),
		fmt.Sprintf("CREATE INDEX %s ON %s (%s, %s)", indexName(d, p.Info, "_spez_shards"), table, column, d.Quote(p.Columns[p.Timestamp])),
	}
}
