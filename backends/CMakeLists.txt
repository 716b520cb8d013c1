fst_component(host host PkgConfig::libisal)
