package ratelimit

import (
	"crypto/sha256"
	"encoding/base64"
	"net/netip"
	"strings"
)

// A key's ID is how it is stored and logged. An address or a small number is its
// own ID. Any other key may be secret, huge or full of braces, and gets a digest.
const (
	digestMark   = "h_"
	digestBytes  = 15
	digestLength = len(digestMark) + digestBytes/3*4

	maxReadableNumber  = len("99999")
	maxReadableAddress = len("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255/128")
)

func isReadable(key string) bool {
	if len(key) > maxReadableAddress {
		return false
	}
	// Most other keys are told by their characters, which spares netip an error.
	var letters, separators, slash bool
	for _, c := range []byte(key) {
		switch {
		case '0' <= c && c <= '9':
		case c == '.' || c == ':':
			separators = true
		case c == '/':
			slash = true
		case 'a' <= c && c <= 'f', 'A' <= c && c <= 'F':
			letters = true
		default:
			return false
		}
	}
	if !separators {
		return len(key) <= maxReadableNumber && !letters && !slash
	}
	var err error
	if slash {
		_, err = netip.ParsePrefix(key)
	} else {
		_, err = netip.ParseAddr(key)
	}
	return err == nil
}

func digest(key string) (id [digestLength]byte) {
	var buf [256]byte // spares most keys a copy on the heap
	sum := sha256.Sum256(append(buf[:0], key...))
	base64.RawURLEncoding.Encode(id[copy(id[:], digestMark):], sum[:digestBytes])
	return id
}

// idOf returns the ID for what is either a key or an ID already. AllowN must not
// use it: a client could then spend a quota by naming its ID.
func idOf(keyOrID string) string {
	if encoded, marked := strings.CutPrefix(keyOrID, digestMark); marked && len(keyOrID) == digestLength {
		if sum, _ := base64.RawURLEncoding.DecodeString(encoded); len(sum) == digestBytes {
			return keyOrID
		}
	}
	if isReadable(keyOrID) {
		return keyOrID
	}
	sum := digest(keyOrID)
	return string(sum[:])
}
