//! Objects, trees and the graph of nodes.
